import jakarta.servlet.http.HttpServlet;
import jakarta.servlet.http.HttpServletRequest;
import jakarta.servlet.http.HttpServletResponse;
import java.io.IOException;
import java.util.concurrent.Semaphore;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.apache.catalina.Context;
import org.apache.catalina.startup.Tomcat;

/** A Tomcat service on loopback, which prints its port. Each request has a virtual thread, and needs one of two connections. */
public class Store extends HttpServlet {
    static final Semaphore POOL = new Semaphore(2, true);

    public static void main(String[] args) throws Exception {
        Tomcat tomcat = new Tomcat();
        tomcat.setPort(0);
        tomcat.getConnector().setProperty("address", "127.0.0.1");
        tomcat.getConnector().setProperty("useVirtualThreads", "true");
        tomcat.getConnector().setProperty("maxKeepAliveRequests", "-1");
        Context context = tomcat.addContext("", null);
        Tomcat.addServlet(context, "store", new Store());
        context.addServletMappingDecoded("/*", "store");
        tomcat.start();
        System.out.println("ready " + tomcat.getConnector().getLocalPort());
        tomcat.getServer().await();
    }

    @Override protected void doGet(HttpServletRequest request, HttpServletResponse response) throws IOException {
        awaitConnection();
        try {
            Thread.sleep(4);
        } catch (InterruptedException error) {
            throw new IOException(error);
        } finally {
            POOL.release();
        }
        response.getWriter().print(render().length());
    }

    static void awaitConnection() { POOL.acquireUninterruptibly(); }

    static String render() {
        return IntStream.range(0, 20_000).mapToObj(item -> "{\"item\":" + item + "}").collect(Collectors.joining(","));
    }
}
