import java.util.concurrent.locks.LockSupport;

/** Computes, allocates and contends for a monitor at once. Usage: java Busy SECONDS. Java 8 source. */
public class Busy {
    static final Object MONITOR = new Object();
    static volatile Object sink;

    static void hold() {
        synchronized (MONITOR) { LockSupport.parkNanos(25_000_000); }
        LockSupport.parkNanos(2_000_000);
    }

    public static void main(String[] args) throws Exception {
        Known.daemon("holder", () -> { while (true) hold(); });
        Known.daemon("waiter", () -> { while (true) hold(); });
        System.out.println("ready");
        for (long end = System.nanoTime() + (long) (Double.parseDouble(args[0]) * 1e9); System.nanoTime() < end; ) {
            Known.split();
            sink = new byte[20_000];
        }
    }
}
