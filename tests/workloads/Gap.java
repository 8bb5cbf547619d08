import java.util.Arrays;

/**
 * Tells for how long a sample holds a thread. It reads the clock without pause, so many frames deep, and ten times a
 * second prints the median of the interruptions. At 4 kHz and more, those are samples and not the kernel's own ticks.
 * Usage: java Gap FRAMES. Java 8 source.
 */
public class Gap {
    static final long SHORTEST_INTERRUPTION = 1000;
    static final long[] interruptions = new long[1 << 14];

    public static void main(String[] args) {
        for (int round = 0; round < 20_000; round++) below(8, 20_000);
        System.out.println("ready");
        int frames = Integer.parseInt(args[0]);
        while (true) {
            int count = below(frames, 100_000_000);
            Arrays.sort(interruptions, 0, count);
            System.out.println("held " + System.nanoTime() + " " + interruptions[count / 2]);
        }
    }

    static int below(int frames, long nanos) {
        return frames == 0 ? listen(nanos) : below(frames - 1, nanos);
    }

    static int listen(long nanos) {
        int count = 0;
        long before = System.nanoTime();
        for (long end = before + nanos; before < end && count < interruptions.length; ) {
            long now = System.nanoTime();
            if (now - before > SHORTEST_INTERRUPTION) interruptions[count++] = now - before;
            before = now;
        }
        return count;
    }
}
