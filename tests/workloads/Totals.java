import java.io.File;
import java.util.Map;
import java.util.TreeMap;
import jdk.jfr.consumer.RecordedEvent;
import jdk.jfr.consumer.RecordingFile;
import org.openjdk.jmc.common.item.IItem;
import org.openjdk.jmc.common.item.IItemIterable;
import org.openjdk.jmc.common.unit.UnitLookup;
import org.openjdk.jmc.flightrecorder.JfrAttributes;
import org.openjdk.jmc.flightrecorder.JfrLoaderToolkit;
import org.openjdk.jmc.flightrecorder.jdk.JdkAttributes;

/** Prints what the JDK's parser, or Mission Control's, finds in JFR files. Usage: java Totals jdk|jmc FILE... */
public class Totals {
    static final Map<String, Long> TOTALS = new TreeMap<>();

    static void add(String key, long amount) { TOTALS.merge(key, amount, Long::sum); }

    static void withJdk(File file) throws Exception {
        try (RecordingFile events = new RecordingFile(file.toPath())) {
            while (events.hasMoreEvents()) {
                RecordedEvent event = events.readEvent();
                String type = file + ":" + event.getEventType().getName();
                add(type, 1);
                add(type + ":nanos", event.getDuration().toNanos());
                for (String field : new String[] {"tlabSize", "weight", "samples"}) {
                    if (event.hasField(field)) add(type + ":" + field, event.getLong(field));
                }
            }
        }
    }

    static void withMissionControl(File file) throws Exception {
        for (IItemIterable items : JfrLoaderToolkit.loadEvents(file)) {
            String type = file + ":" + items.getType().getIdentifier();
            var stacks = JfrAttributes.EVENT_STACKTRACE.getAccessor(items.getType());
            var sizes = JdkAttributes.TLAB_SIZE.getAccessor(items.getType());
            var durations = JfrAttributes.DURATION.getAccessor(items.getType());
            for (IItem item : items) {
                add(type, 1);
                if (sizes != null) add(type + ":tlabSize", sizes.getMember(item).clampedLongValueIn(UnitLookup.BYTE));
                if (durations != null) add(type + ":nanos", durations.getMember(item).clampedLongValueIn(UnitLookup.NANOSECOND));
                if (stacks == null) continue;
                var method = stacks.getMember(item).getFrames().get(0).getMethod();
                add(type + ":" + method.getType().getFullName() + "." + method.getMethodName(), 1);
            }
        }
    }

    public static void main(String[] args) throws Exception {
        for (int index = 1; index < args.length; index++) {
            if (args[0].equals("jdk")) withJdk(new File(args[index]));
            else withMissionControl(new File(args[index]));
        }
        TOTALS.forEach((key, total) -> System.out.println(key + " " + total));
    }
}
