import java.lang.reflect.Method;
import java.net.URL;
import java.net.URLClassLoader;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.concurrent.Semaphore;
import java.util.function.IntSupplier;

/** All that is hard on a profiler, at once. It ends after some seconds with its threads running. With a second
 * argument its native code also forks and loads libraries. Java 8 source. */
public class Hostile {
    static volatile long sink;
    static volatile int beats;

    public static class Leaf implements IntSupplier {
        @Override public int getAsInt() {
            int sum = 0;
            for (int i = 0; i < 2000; i++) sum += Integer.toString(i).hashCode();
            return sum;
        }
    }

    static native void redefine(Class<?> old, byte[] bytes);
    static native void runAttachedThread(Runnable body);
    static native void loadAndAllocate(String library);
    static native void forkAndAllocate();
    static native boolean isHooked();

    public static void main(String[] args) throws Exception {
        String home = System.getProperty("java.class.path").split(":")[0];
        System.load(home + "/libhostile.so");
        byte[] leaf = Files.readAllBytes(Paths.get(home, "Hostile$Leaf.class"));
        URL[] path = {Paths.get(home).toUri().toURL()};
        forever(() -> {
            try (URLClassLoader loader = new URLClassLoader(path, null)) {
                IntSupplier fresh = (IntSupplier) loader.loadClass("Hostile$Leaf").getConstructor().newInstance();
                for (int i = 0; i < 30; i++) sink += fresh.getAsInt();
            }
        });
        // Each redefinition throws away the compiled code that runs the class, in the middle of its calls.
        forever(() -> { Thread.sleep(40); redefine(Leaf.class, leaf); });
        forever(() -> sink += new Leaf().getAsInt());
        forever(() -> { try { overflow(); } catch (StackOverflowError expected) { Thread.sleep(20); } });
        forever(() -> Known.daemon("brief", () -> sink += new Leaf().getAsInt()).join());
        forever(() -> runAttachedThread(() -> sink += new Leaf().getAsInt()));
        if (args.length > 1) {
            Semaphore loads = new Semaphore(0);
            for (int i = 0; i < 2; i++) forever(() -> { loadAndAllocate(home + "/liblate.so"); loads.release(); Thread.sleep(1); });
            forever(() -> { forkAndAllocate(); Thread.sleep(100); });
            // "hooked" promises some whole loads under the hooks, however busy the machine is.
            forever(() -> {
                boolean wasHooked = isHooked();
                loads.drainPermits();
                loads.acquire(8);
                System.out.println(wasHooked && isHooked() ? "hooked" : "direct");
            });
        }
        forever(() -> { Thread.sleep(700); System.gc(); });
        for (Method start : Thread.class.getMethods()) {
            if (!start.getName().equals("startVirtualThread")) continue;
            forever(() -> ((Thread) start.invoke(null, (Runnable) () -> { Thread.yield(); sink += new Leaf().getAsInt(); })).join());
            // Deep stacks that freeze and thaw piece by piece, and wait for a monitor, while their chunks are collected.
            for (int i = 0; i < 200; i++) start.invoke(null, (Runnable) () -> { while (true) freeze(100); });
        }
        System.out.println("ready");
        Thread.sleep((long) (Double.parseDouble(args[0]) * 1000));
        System.out.println("rounds " + beats);
        System.exit(0);
    }

    static void freeze(int depth) {
        byte[] kept = new byte[64];
        if (depth > 0) freeze(depth - 1); else java.util.concurrent.locks.LockSupport.parkNanos(20_000_000);
        if (depth % 40 == 0) Thread.yield();
        if (depth == 50) synchronized (Hostile.class) { sink += kept.length; }
    }

    static void overflow() { overflow(); sink++; }

    static void forever(Known.Round round) {
        Known.daemon("hostile", () -> {
            try {
                for (; ; beats++) round.run();
            } catch (Exception error) {
                error.printStackTrace();
                Runtime.getRuntime().halt(3);
            }
        });
    }
}
