import com.github.luben.zstd.ZstdCompressCtx;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.SynchronousQueue;
import java.util.zip.Deflater;

/** Troubles CASE SECONDS: native leaks, long pauses, and a thread that waits for another. Java 8 source. */
public class Troubles {
    static final List<Object> KEPT = new ArrayList<>();
    static final SynchronousQueue<Object> QUEUE = new SynchronousQueue<>();

    public static void main(String[] args) throws Exception {
        Known.Round round = prepare(args[0]);
        System.out.println("ready");
        long end = System.nanoTime() + (long) (Double.parseDouble(args[1]) * 1e9), rounds = 0;
        for (; System.nanoTime() < end; Known.report(++rounds)) round.run();
        System.out.println("rounds " + rounds);
    }

    static Known.Round prepare(String name) throws Exception {
        switch (name) {
            case "leak": return () -> { leakDirect(); leakDeflater(); churnDeflater(); Thread.sleep(10); };
            case "zstd": return () -> { leakZstd(); churnZstd(); Thread.sleep(10); };
            case "deflaters": return () -> { thrice(); once(); Thread.sleep(5); };
            case "malloc": return Troubles::allocateAndFree;
            case "wake":
                Known.daemon("producer", () -> { while (true) produce(); });
                return Troubles::consume;
            case "safepoint":
                for (int i = 0; i < 30_000; i++) sum = checksum(1000);
                Known.daemon("batch", () -> { while (true) { Known.sleepQuietly(300); sum = checksum(150_000_000); } });
                return Troubles::serve;
            case "collect":
                for (int i = 0; i < 3_000_000; i++) KEPT.add(new int[i % 3]);
                return () -> { Thread.sleep(200); tidyUp(); };
            default: throw new IllegalArgumentException("unknown case " + name);
        }
    }

    /** Each of the two keeps about 256 KB. */
    static void leakDirect() { KEPT.add(ByteBuffer.allocateDirect(262_144)); }
    static void leakDeflater() { KEPT.add(new Deflater()); }
    static void churnDeflater() { for (int i = 0; i < 8; i++) new Deflater().end(); }

    static ZstdCompressCtx compressor() {
        ZstdCompressCtx context = new ZstdCompressCtx();
        context.compress(new byte[20_000]);
        return context;
    }
    static void leakZstd() { KEPT.add(compressor()); }
    static void churnZstd() { for (int i = 0; i < 4; i++) compressor().close(); }

    static void thrice() { for (int i = 0; i < 3; i++) new Deflater().end(); }
    static void once() { new Deflater().end(); }

    static sun.misc.Unsafe unsafe;
    static final long[] BLOCKS = new long[256];
    /** It does nothing but replace blocks of 16 to 1,039 bytes. */
    static void allocateAndFree() throws Exception {
        if (unsafe == null) {
            java.lang.reflect.Field field = sun.misc.Unsafe.class.getDeclaredField("theUnsafe");
            field.setAccessible(true);
            unsafe = (sun.misc.Unsafe) field.get(null);
        }
        for (int i = 0; i < 1024; i++) {
            unsafe.freeMemory(BLOCKS[i & 255]);
            unsafe.putLong(BLOCKS[i & 255] = unsafe.allocateMemory(16 + (i * 389 & 1023)), i);
        }
    }

    static volatile long sum;
    static volatile Object garbage;
    /** Under the parallel collector, C2 puts no poll for safepoints into this loop. */
    static long checksum(int turns) {
        long sum = 1;
        for (int i = 0; i < turns; i++) sum = sum * 31 + (sum >>> 7) + i;
        return sum;
    }
    static void serve() throws InterruptedException {
        long start = System.nanoTime();
        for (int i = 0; i < 200; i++) garbage = new byte[10_000];
        Thread.sleep(1);
        if (System.nanoTime() - start > 50e6) System.out.println("stall_ms " + (System.nanoTime() - start) / 1e6);
    }
    static void tidyUp() { System.gc(); }

    static void produce() {
        Known.sleepQuietly(20);
        try { handOver(); } catch (InterruptedException error) { throw new IllegalStateException(error); }
    }
    static void handOver() throws InterruptedException { QUEUE.put(""); }
    static void consume() throws InterruptedException { QUEUE.take(); }
}
