import java.util.ArrayDeque;
import java.util.Deque;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Semaphore;
import java.util.concurrent.atomic.AtomicLong;
import java.util.stream.IntStream;
import java.util.zip.Deflater;

/** A service with each trouble of docs/recipes.md. Usage, on JDK 21 or later: java examples/Outage.java [SECONDS] */
public class Outage {
    static final int CLIENTS = 20;
    static final int ADDRESSES = Integer.getInteger("addresses", 300);
    static final Semaphore CONNECTIONS = new Semaphore(2, true);
    static final AtomicLong REQUESTS = new AtomicLong();
    static final Deque<byte[]> SESSIONS = new ArrayDeque<>();
    static final Deque<Deflater> DEFLATERS = new ArrayDeque<>();
    static final String[] CATALOGUE = IntStream.range(0, 1_500_000).mapToObj(id -> "item " + id).toArray(String[]::new);
    static volatile long sink;

    public static void main(String[] args) throws InterruptedException {
        ExecutorService executor = Executors.newVirtualThreadPerTaskExecutor();
        for (int i = 0; i < CLIENTS; i++) {
            executor.submit(() -> {
                while (true) handle(REQUESTS.incrementAndGet());
            });
        }
        System.out.println("ready " + ProcessHandle.current().pid());
        double seconds = args.length > 0 ? Double.parseDouble(args[0]) : Double.POSITIVE_INFINITY;
        for (double slept = 0; slept < seconds; slept += 1.5) {
            Thread.sleep(1500);
            tidyUp();
            System.out.println(REQUESTS + " requests");
        }
    }

    static void handle(long request) throws InterruptedException {
        validate(request);
        query();
        remember();
        if (request % 20 == 0) compress();
        render();
    }

    /** It compiles its pattern at each call. */
    static void validate(long request) {
        for (int i = 0; i < ADDRESSES; i++) {
            if (("user" + request + "@example.com").matches("[\\w.+-]+@[\\w-]+(\\.[\\w-]+)+")) sink++;
        }
    }

    /** The pool is too small for the clients. */
    static void query() throws InterruptedException {
        CONNECTIONS.acquire();
        try {
            Thread.sleep(5);
        } finally {
            CONNECTIONS.release();
        }
    }

    /** This leak and the next have a limit, so that the example can run on. */
    static synchronized void remember() {
        SESSIONS.add(new byte[10_000]);
        if (SESSIONS.size() > 15_000) SESSIONS.remove();
    }

    static synchronized void compress() {
        DEFLATERS.add(new Deflater());
        if (DEFLATERS.size() > 750) DEFLATERS.remove().end();
    }

    static void render() {
        long sum = 0;
        for (int i = 0; i < 100_000; i++) sum = sum * 31 + (sum >>> 7) + i;
        sink += sum;
    }

    static void tidyUp() {
        System.gc();
    }
}
