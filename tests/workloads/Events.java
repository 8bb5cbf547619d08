import java.io.ByteArrayOutputStream;
import java.io.DataOutputStream;
import java.io.FileInputStream;
import java.io.InputStream;
import java.io.RandomAccessFile;
import java.lang.management.ManagementFactory;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.nio.channels.Selector;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.locks.LockSupport;
import java.util.concurrent.locks.ReentrantLock;

/** Workloads with known amounts of other things than CPU time. Usage: java Events CASE SECONDS. Java 8 source. */
public class Events {
    static volatile Object sink;
    static final List<long[]> KEPT = new ArrayList<>();
    static final ReentrantLock LOCK = new ReentrantLock();

    public static void main(String[] args) throws Exception {
        if (args[0].equals("methods")) new Crowd().load(200);
        long end = System.nanoTime() + (long) (Double.parseDouble(args[1]) * 1e9);
        System.out.println("ready");
        switch (args[0]) {
            case "alloc": garbage(); leak(); break;
            case "leak": garbageInBrief(); leak(); break;
            case "select": for (Selector selector = Selector.open(); System.nanoTime() < end; ) select(selector); break;
            case "faults": refill(end); break;
            case "locks": while (System.nanoTime() < end) contend(); break;
            case "methods": while (System.nanoTime() < end) Known.split(); break;
            case "deepens":
                for (long middle = (System.nanoTime() + end) / 2; System.nanoTime() < middle; ) Known.split();
                while (System.nanoTime() < end) Known.sink = Known.descend(400);
                break;
            case "names":
                for (int number = 0; number < 40; number++) new Thread(() -> litter(end), "a-worker-with-the-number-" + number).start();
                break;
            case "virtual": virtual(end); break;
            case "migrate": migrate(end); break;
            case "relay": relay(end); break;
            case "fork": fork(args[2]); break;
            case "flood": while (System.nanoTime() < end) { garbage(); } leak(); break;
            case "spawn": while (System.nanoTime() < end) new ProcessBuilder("/bin/true").start().waitFor(); printTimes(); break;
            case "fleeting": while (System.nanoTime() < end) Known.daemon("fleeting", Events::handle).join(); printTimes(); break;
            case "syscalls": for (InputStream in = new FileInputStream("/dev/urandom"); System.nanoTime() < end; ) readAndSpin(in); printTimes(); break;
            case "shell": new ProcessBuilder("sh", "-c", args[2]).inheritIO().start().waitFor(); Thread.sleep((end - System.nanoTime()) / 1_000_000); break;
            case "crowd": crowd(end); break;
            case "child": new ProcessBuilder(args[2], args[1]).inheritIO().start().waitFor(); break;
            default: throw new IllegalArgumentException("unknown case " + args[0]);
        }
    }

    /** Each round cuts the pages off a mapped file, so that it faults on all of them again. */
    static void refill(long end) throws Exception {
        try (RandomAccessFile file = new RandomAccessFile("pages", "rw")) {
            ByteBuffer pages = file.getChannel().map(FileChannel.MapMode.READ_WRITE, 0, 1 << 22);
            while (System.nanoTime() < end) {
                file.setLength(0);
                file.setLength(pages.capacity());
                touch(pages);
            }
        }
    }

    static void touch(ByteBuffer pages) { for (int at = 0; at < pages.capacity(); at += 4096) pages.put(at, (byte) 1); }

    static long handled;

    /** A quarter of a millisecond. */
    static void handle() {
        long start = System.nanoTime();
        while (System.nanoTime() < start + 250_000) Known.sink = Known.spin(1000);
        handled += System.nanoTime() - start;
    }

    /**
     * The JDK reads into a buffer on its stack, whose unused part keeps what was there before. The rounds differ in
     * length, since a clock can fall into step with a steady loop of a few microseconds.
     */
    static void readAndSpin(InputStream in) throws Exception {
        in.read(Known.BLOCK, 0, 2048);
        Known.sink = Known.spin(ThreadLocalRandom.current().nextInt(4000));
    }

    /** In seconds: in `handle`, of this thread, and of the children that have ended. */
    static void printTimes() throws Exception {
        String[] fields = new String(Files.readAllBytes(Paths.get("/proc/self/stat"))).split(" ");
        System.out.println("handled " + handled / 1e9);
        System.out.println("own " + ManagementFactory.getThreadMXBean().getCurrentThreadCpuTime() / 1e9);
        System.out.println("children " + (Long.parseLong(fields[15]) + Long.parseLong(fields[16])) / 100.0);
    }

    /** Runs `alloc` in another JVM, as a build tool runs its tests. With "bare", that one has no environment. */
    static void fork(String how) throws Exception {
        String java = System.getProperty("java.home") + "/bin/java", path = System.getProperty("java.class.path");
        boolean isBare = how.equals("bare");
        ProcessBuilder child = new ProcessBuilder(java, "-XX:-UsePerfData", "-cp", path, "Events", isBare ? "flood" : "alloc", "2");
        if (isBare) child.environment().clear();
        child.inheritIO().start().waitFor();
    }

    /** Threads with deep stacks contend for a monitor until the end, and then nothing does. */
    static void crowd(long end) throws Exception {
        Object monitor = new Object();
        List<Thread> threads = new ArrayList<>();
        for (int i = 0; i < 200; i++) threads.add(Known.daemon("crowd", () -> queue(100, monitor, end)));
        for (Thread thread : threads) thread.join();
        System.out.println("calm");
        Thread.sleep(600_000);
    }

    static void queue(int depth, Object monitor, long end) {
        if (depth > 0) queue(depth - 1, monitor, end);
        else while (System.nanoTime() < end) { synchronized (monitor) { LockSupport.parkNanos(1000); } LockSupport.parkNanos(1000); }
    }

    /** Fills the heap with what looks like a thread's name. */
    static void litter(long end) {
        while (System.nanoTime() < end) {
            String[] texts = new String[60];
            for (int i = 0; i < texts.length; i++) texts[i] = "litter" + i;
            sink = texts;
        }
    }

    /** 4 GiB, with the arrays' headers. */
    static void garbage() { for (int i = 0; i < 4 << 20; i++) sink = new byte[1008]; }

    /** 64 MiB: too few samples for a flood, which `--live` would thin out, however fast the machine is. */
    static void garbageInBrief() { for (int i = 0; i < 64 << 10; i++) sink = new byte[1008]; }

    /** 128 MiB. */
    static void leak() { for (int i = 0; i < 128 << 10; i++) KEPT.add(new long[126]); }

    /** As many methods in one loader as a large service has, in interfaces of a thousand each. */
    static class Crowd extends ClassLoader {
        static final List<Class<?>> LOADED = new ArrayList<>();

        void load(int classes) throws Exception {
            for (int number = 0; number < classes; number++) {
                ByteArrayOutputStream bytes = new ByteArrayOutputStream();
                DataOutputStream out = new DataOutputStream(bytes);
                out.writeLong(0xCAFEBABE00000034L);
                out.writeShort(6 + 1000);
                for (String text : new String[] {"Wide" + number, "java/lang/Object", "()V"}) { out.write(1); out.writeUTF(text); }
                for (int name = 1; name <= 2; name++) { out.write(7); out.writeShort(name); }
                for (int method = 0; method < 1000; method++) { out.write(1); out.writeUTF("m" + method); }
                // Flags, this class, its superclass, and the counts of interfaces, fields and methods.
                for (int word : new int[] {0x601, 4, 5, 0, 0, 1000}) out.writeShort(word);
                for (int method = 0; method < 1000; method++) for (int word : new int[] {0x401, 6 + method, 3, 0}) out.writeShort(word);
                out.writeShort(0);
                LOADED.add(Class.forName(defineClass(null, bytes.toByteArray(), 0, bytes.size()).getName(), true, this));
            }
        }
    }

    static void select(Selector selector) throws Exception { selector.select(2); }

    /** Half the time goes to waiting for the lock, and half to a park that is no wait for one. */
    static void contend() {
        Known.daemon("holder", () -> { LOCK.lock(); Known.sleepQuietly(20); LOCK.unlock(); });
        while (!LOCK.isLocked()) Thread.yield();
        LOCK.lock();
        LOCK.unlock();
        LockSupport.parkNanos(20_000_000);
    }

    static void virtual(long end) throws Exception {
        ExecutorService threads = (ExecutorService) Executors.class.getMethod("newVirtualThreadPerTaskExecutor").invoke(null);
        while (System.nanoTime() < end) threads.submit(() -> { mounted(); descend(20); }).get();
    }
    static void mounted() { Known.sink = Known.spin(300_000); }
    static void descend(int depth) { if (depth > 0) descend(depth - 1); else resumed(); }
    static void resumed() { Thread.yield(); Known.sink = Known.spin(300_000); }

    /** Compiled virtual threads that change carriers. The VM thaws the shallow ones whole, the deep ones by the frame. */
    static void migrate(long end) throws Exception {
        ExecutorService threads = (ExecutorService) Executors.class.getMethod("newVirtualThreadPerTaskExecutor").invoke(null);
        List<Callable<Long>> tasks = new ArrayList<>();
        for (int depth : new int[] {2, 2, 2, 2, 200, 200, 200, 200}) tasks.add(() -> wide(depth, 1, 2, 3, 4, 5, 6, 7, 8));
        while (System.nanoTime() < end) threads.invokeAll(tasks);
    }

    /** Some of its arguments go on the stack. */
    static long wide(int depth, long a, long b, long c, long d, long e, long f, long g, long h) {
        if (depth > 0) return wide(depth - 1, b, c, d, e, f, g, h, a) + 1;
        Thread.yield();
        return Known.spin(20_000) + a + b + c + d + e + f + g + h;
    }

    public static class Red implements Runnable {
        @Override public void run() { for (long end = System.nanoTime() + 300_000_000; System.nanoTime() < end; ) { } }
    }

    public static class Tan implements Runnable {
        @Override public void run() { for (long end = System.nanoTime() + 300_000_000; System.nanoTime() < end; ) { } }
    }

    /** Each class is unloaded, and the next takes its very place. */
    static void relay(long end) throws Exception {
        while (System.nanoTime() < end) { callRed(); System.gc(); callTan(); System.gc(); }
    }
    static void callRed() throws Exception { fresh("Events$Red").run(); }
    static void callTan() throws Exception { fresh("Events$Tan").run(); }

    static Runnable fresh(String name) throws Exception {
        java.net.URL[] path = {Events.class.getProtectionDomain().getCodeSource().getLocation()};
        return (Runnable) new java.net.URLClassLoader(path, null).loadClass(name).getConstructor().newInstance();
    }
}
