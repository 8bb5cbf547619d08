import java.io.FileInputStream;
import java.io.IOException;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.Random;

/** A shop that works in Java, in C and in the kernel. Usage: java Shop SECONDS, with the library that `make demo` builds. */
public class Shop {
    static final Random RANDOM = new Random(1);

    /** In receipt.c. */
    static native long printReceipt(int items);

    public static void main(String[] args) throws IOException {
        System.loadLibrary("receipt");
        long end = System.nanoTime() + (long) (Double.parseDouble(args[0]) * 1e9);
        long orders = 0;
        try (FileInputStream entropy = new FileInputStream("/dev/urandom")) {
            for (; System.nanoTime() < end; orders++) {
                openSession(entropy);
                printReceipt(search().size());
            }
        }
        System.out.println(orders + " orders");
    }

    static void openSession(FileInputStream entropy) throws IOException {
        if (entropy.read(new byte[8000]) < 0) throw new IOException("no entropy");
    }

    static List<String> search() {
        List<String> found = new ArrayList<>();
        for (int i = 0; i < 200; i++) found.add("item " + RANDOM.nextInt(100_000));
        found.sort(Comparator.naturalOrder());
        return found;
    }
}
