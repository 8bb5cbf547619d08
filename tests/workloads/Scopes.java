import java.util.concurrent.StructuredTaskScope;

/** Scopes CASE: structured concurrency, as JDK 21 previews it, until it is killed. */
public class Scopes {
    public static void main(String[] args) throws Exception {
        if (args[0].equals("tree")) {
            Thread.startVirtualThread(() -> fork(10));
            Thread.ofPlatform().daemon().start(Virtual::makeGarbage);
            Thread.sleep(2000);
            System.out.println("ready");
            Thread.sleep(3_600_000);
        }
        System.out.println("ready");
        // Four forks live for half of the time.
        while (true) {
            try (var scope = new StructuredTaskScope<Object>()) {
                for (int i = 0; i < 4; i++) scope.fork(Scopes::brief);
                scope.join();
            }
            Thread.sleep(30);
        }
    }

    /** It has 2 to the power of `levels` leaves. */
    static Object fork(int levels) {
        try (var scope = new StructuredTaskScope<Object>()) {
            for (int i = 0; i < 2; i++) scope.fork(() -> levels == 1 ? leaf() : fork(levels - 1));
            return scope.join();
        } catch (InterruptedException error) {
            return null;
        }
    }

    static Object leaf() throws Exception { Thread.sleep(3_600_000); return null; }
    static Object brief() throws Exception { Thread.sleep(30); return null; }
}
