import java.io.FileInputStream;
import java.io.IOException;

/**
 * Few and fixed stacks, with each kind of frame in them, for the tapes. Run it with -Xbatch, with the methods named
 * `interpreted*` and `main` excluded from compilation, and with all but `inlined*` and `value` kept from inlining.
 */
public class Shapes {
    static long sink;
    static volatile boolean holds, isHeld;
    static final byte[] from = new byte[1 << 16], to = new byte[1 << 16];

    static class Base {
        int value() { return 1; }
    }

    static class Late extends Base {
        @Override int value() { return 2; }
    }

    static int tiny(int x) { return x + 1; }

    static int interpretedLeaf(int x) { return x * 3; }

    static void interpretedCaller() {
        int x = 0;
        for (int i = 0; i < 2000; i++) x = interpretedLeaf(tiny(x));
        sink += x;
    }

    static int relay(int x) { return tiny(x) + 1; }

    static void compiledCaller() {
        int x = 0;
        for (int i = 0; i < 20000; i++) x = relay(x);
        sink += x;
    }

    static long inlinedInner(long x) { return x / ((x & 1023) | 3); }

    static long inlinedOuter(long x) { return inlinedInner(x * 31 + 0x1234567890L) + 7; }

    static void inliner() {
        long x = sink;
        for (int i = 0; i < 5000; i++) x = inlinedOuter(x);
        sink += x;
    }

    static void copier() {
        for (int i = 0; i < 20; i++) System.arraycopy(from, i, to, 0, from.length - i);
    }

    static void reader(FileInputStream zero) throws IOException {
        for (int i = 0; i < 10; i++) zero.read(to);
    }

    /** It is compiled while Base has no subclass. Loading one makes its frame await deoptimisation. */
    static int victim(Base base) throws Exception {
        hold();
        return base.value();
    }

    static void hold() throws Exception {
        if (!holds) return;
        Class.forName("Shapes$Late").getDeclaredConstructor().newInstance();
        isHeld = true;
        while (true) spin();
    }

    static void spin() {
        long x = sink;
        for (int i = 0; i < 1000; i++) x = x * 31 + i;
        sink = x;
    }

    static class Holder extends Thread {
        @Override public void run() { interpretedHolder(); }
    }

    static void interpretedHolder() {
        try {
            Base base = new Base();
            for (int i = 0; i < 200000; i++) victim(base);
            holds = true;
            victim(base);
        } catch (Exception error) {
            throw new IllegalStateException(error);
        }
    }

    public static void main(String[] arguments) throws IOException {
        new Holder().start();
        FileInputStream zero = new FileInputStream("/dev/zero");
        for (int round = 0;; round++) {
            if (round == 20000) System.out.println(isHeld ? "ready" : "no frame is held");
            interpretedCaller();
            compiledCaller();
            inliner();
            copier();
            reader(zero);
        }
    }
}
