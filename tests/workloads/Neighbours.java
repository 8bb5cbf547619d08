/**
 * Neighbours CASE SECONDS [ARGUMENT]: a JVM whose native code has signal habits of its own. It prints `done` if it
 * came to no harm. A case that changes something halfway spins in `before`, and then as much in `after`.
 * Java 8 source.
 */
public class Neighbours {
    static native void alternateStack(int bytes);
    static native void handleSignals(boolean onAlternateStack);
    static native void handleUrgent();
    static native void blockSignals();
    static native void borrowSignal();
    static native long straySignals();
    static native boolean urgentInterruptsRead();
    static native int interruptedWaits();
    static native void runOnSmallStack(int bytes);
    static native void spinCheckingAlignment();
    static native void spinWhileCancelled();
    static native void spinUntilTimeout(boolean allowsNesting);
    static native void cancelSpinner();
    static native void readAfterJump();
    static native void setGroupAfterJump();
    static native void exec(String program, String argument);
    static native void startGoroutine();
    static native void collectGo();

    static volatile long sink;
    static int interrupted;

    public static void main(String[] args) throws Exception {
        double seconds = Double.parseDouble(args[1]);
        System.load(System.getProperty("java.class.path").split(":")[0] + "/libneighbours.so");
        switch (args[0]) {
            case "altstack": alternateStack(Integer.parseInt(args[2])); break;
            case "onstack": alternateStack(Integer.parseInt(args[2])); handleSignals(true); break;
            case "exec": Known.startParked(Integer.getInteger("known.threads", 0)); break;
            case "interrupt": handleUrgent(); break;
            case "taken": handleSignals(false); break;
            case "go": System.load(args[2]); startGoroutine(); break;
            default:
        }
        System.out.println("ready");
        switch (args[0]) {
            case "altstack": case "onstack": case "taken": before(seconds); break;
            case "interrupt": before(seconds); System.out.println("interrupts " + urgentInterruptsRead()); break;
            case "takeover": { long rounds = before(seconds / 2); handleSignals(false); after(rounds); break; }
            case "restored": { long rounds = before(seconds / 2); borrowSignal(); after(rounds); break; }
            case "block": { long rounds = before(seconds / 2); blockSignals(); after(rounds); break; }
            case "exec": before(seconds / 2); exec(args[2], String.valueOf(seconds / 2)); break;
            case "go": repeat(seconds, () -> { collectGo(); after(100); }); break;
            case "coroutine": repeat(seconds, () -> runOnSmallStack(Integer.parseInt(args[2]))); break;
            case "aligned": repeat(seconds, Neighbours::spinCheckingAlignment); break;
            case "cancelled": repeat(seconds, Neighbours::spinWhileCancelled); break;
            case "timeouts": repeat(seconds, () -> spinUntilTimeout(false)); break;
            case "workers": abandonWork(seconds); after(3000); break;
            case "jumped": new Thread(Neighbours::readAfterJump).start(); break;
            case "setgid": setGroupAfterJump(); break;
            case "waits": repeat(seconds, () -> interrupted += interruptedWaits()); break;
            case "deepwaits": descend(1500, seconds); break;
            default: throw new IllegalArgumentException("unknown case " + args[0]);
        }
        System.out.println("interrupted " + interrupted + "\nstray " + straySignals() + "\ndone");
    }

    /** Other threads than this one are cancelled, or jump out of their work. */
    static void abandonWork(double seconds) throws InterruptedException {
        Thread jumper = new Thread(() -> repeat(seconds, () -> spinUntilTimeout(true)));
        jumper.start();
        repeat(seconds, Neighbours::cancelSpinner);
        jumper.join();
    }

    static void descend(int depth, double seconds) {
        if (depth > 0) descend(depth - 1, seconds); else repeat(seconds, Neighbours::interruptedWaits);
    }

    /** On a busy machine it takes longer, so that there are samples enough. */
    static long before(double seconds) {
        long rounds = repeat(seconds, Neighbours::spin);
        for (; rounds < 2000; rounds++) spin();
        return rounds;
    }

    static void after(long rounds) { for (long round = 0; round < rounds; round++) spin(); }
    static void spin() { sink = Known.spin(100_000); }

    static long repeat(double seconds, Runnable round) {
        long rounds = 0;
        for (long end = System.nanoTime() + (long) (seconds * 1e9); System.nanoTime() < end; rounds++) round.run();
        return rounds;
    }
}
