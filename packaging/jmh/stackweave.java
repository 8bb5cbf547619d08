import java.io.File;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.lang.management.ManagementFactory;
import java.net.URISyntaxException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collection;
import java.util.Collections;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import org.openjdk.jmh.infra.BenchmarkParams;
import org.openjdk.jmh.infra.IterationParams;
import org.openjdk.jmh.profile.ExternalProfiler;
import org.openjdk.jmh.profile.InternalProfiler;
import org.openjdk.jmh.profile.ProfilerException;
import org.openjdk.jmh.results.BenchmarkResult;
import org.openjdk.jmh.results.IterationResult;
import org.openjdk.jmh.results.Result;
import org.openjdk.jmh.results.TextResult;
import org.openjdk.jmh.runner.IterationType;

/**
 * Records the measured iterations of each benchmark. JMH knows a profiler by its class's full name, so this one has
 * the name that is typed after {@code -prof}, and no package.
 *
 * <p>The external half runs in JMH's own JVM and numbers the forks. The internal half runs in each fork, and starts
 * {@code stackweave record} on it.
 */
public final class stackweave implements InternalProfiler, ExternalProfiler {
    /** Counts from 0 at the first fork that is measured. */
    private static final String FORK = "stackweave.fork";
    private static final long POLL_MILLIS = 10;
    /** Longer names are shortened to leave room for an extension. */
    private static final int MAX_NAME = 200;
    private static final List<String> OUTPUTS =
            Arrays.asList("html", "svg", "folded", "collapsed", "pb.gz", "jfr", "cpuprofile", "speedscope.json", "json", "txt");

    private final Map<String, String> options = new LinkedHashMap<>();
    private final Map<String, Integer> forks = new HashMap<>();
    private int iterations;
    private Process recorder;
    private Path log;
    private Path recorded;

    /** JMH's service loader needs it. */
    public stackweave() throws ProfilerException {
        this("");
    }

    /** Takes {@code key=value;key=value}. */
    public stackweave(String line) throws ProfilerException {
        options.put("dir", "profiles");
        options.put("output", "html");
        options.put("event", "cpu");
        options.put("frequency", "999");
        options.put("flags", "");
        options.put("binary", binary());
        String usage = "give key=value;key=value. The keys, with their defaults: " + options;
        for (String option : line.split(";")) {
            String[] parts = option.trim().split("=", 2);
            if (parts.length == 2 && options.containsKey(parts[0])) {
                options.put(parts[0], parts[1]);
            } else if (!parts[0].isEmpty()) {
                throw new ProfilerException("`" + option + "` is no option of stackweave's: " + usage);
            }
        }
        options.put("output", options.get("output").replace("flamegraph", "html").replace("text", "txt"));
        if (!OUTPUTS.containsAll(Arrays.asList(options.get("output").split(",")))) {
            throw new ProfilerException("`output=" + options.get("output") + "` names an unknown format: choose from " + OUTPUTS);
        }
    }

    /** The one beside this jar, or else the one on PATH. */
    private static String binary() throws ProfilerException {
        try {
            Path jar = Paths.get(stackweave.class.getProtectionDomain().getCodeSource().getLocation().toURI());
            Path beside = jar.resolveSibling("stackweave");
            return Files.isExecutable(beside) && Files.isRegularFile(beside) ? beside.toString() : "stackweave";
        } catch (URISyntaxException error) {
            throw new ProfilerException(error);
        }
    }

    @Override
    public String getDescription() {
        return "stackweave: Java, native code and the kernel in one stack";
    }

    @Override
    public Collection<String> addJVMOptions(BenchmarkParams benchmark) {
        int fork = forks.merge(benchmark.id(), 1, Integer::sum) - 1 - benchmark.getWarmupForks();
        return Arrays.asList("-XX:+UnlockDiagnosticVMOptions", "-XX:+DebugNonSafepoints", "-D" + FORK + "=" + fork);
    }

    private static boolean isMeasured(IterationParams iteration) {
        return iteration.getType() == IterationType.MEASUREMENT && Integer.getInteger(FORK, 0) >= 0;
    }

    private Process start(List<String> arguments) throws IOException {
        List<String> command = new ArrayList<>(Collections.singleton(options.get("binary")));
        command.addAll(arguments);
        return new ProcessBuilder(command).redirectErrorStream(true).redirectOutput(log.toFile()).start();
    }

    private String said() throws IOException {
        return new String(Files.readAllBytes(log), StandardCharsets.UTF_8);
    }

    private void startRecording() throws IOException, InterruptedException {
        Path dir = Files.createDirectories(Paths.get(options.get("dir")));
        log = Files.createTempFile(dir, ".stackweave-", ".log");
        recorded = Files.createTempFile(dir, ".stackweave-", ".pb.gz");
        log.toFile().deleteOnExit();
        recorded.toFile().deleteOnExit();
        String pid = ManagementFactory.getRuntimeMXBean().getName().split("@")[0];
        List<String> arguments = new ArrayList<>(Arrays.asList("record", "-p", pid, "-o", recorded.toString()));
        Collections.addAll(arguments, "-e", options.get("event"), "-F", options.get("frequency"));
        if (!options.get("flags").isEmpty()) {
            Collections.addAll(arguments, options.get("flags").trim().split(" +"));
        }
        recorder = start(arguments);
        while (!said().contains("until Ctrl-C")) {
            if (recorder.waitFor(POLL_MILLIS, TimeUnit.MILLISECONDS)) {
                throw new IOException("stackweave has not started: " + said());
            }
        }
    }

    /** Adds this fork's samples to those of the earlier ones. Returns what there is to tell. */
    private String finishRecording(BenchmarkParams benchmark) throws IOException, InterruptedException {
        recorder.destroy();
        recorder.waitFor();
        String summary = said().replaceAll("(?m)^.*(until Ctrl-C|\\.stackweave-).*\\n", "");
        String id = benchmark.id().replaceAll("[^\\w.=,+-]", "_");
        String name = id.length() > MAX_NAME ? id.substring(0, MAX_NAME) + Integer.toHexString(id.hashCode()) : id;
        String stem = options.get("dir") + File.separator + name + ".";
        List<String> arguments = new ArrayList<>(Arrays.asList("convert", "--title", benchmark.id(), recorded.toString()));
        if (Integer.getInteger(FORK, 0) > 0 && Files.exists(Paths.get(stem + "pb.gz"))) {
            arguments.add(stem + "pb.gz");
        }
        for (String extension : ("pb.gz," + options.get("output")).split(",")) {
            Collections.addAll(arguments, "-o", stem + extension);
        }
        if (start(arguments).waitFor() != 0) {
            throw new IOException("stackweave has written no profile: " + summary + said());
        }
        return summary + said() + "wrote " + stem + "{pb.gz," + options.get("output") + "}\n";
    }

    @Override
    public void beforeIteration(BenchmarkParams benchmark, IterationParams iteration) {
        if (!isMeasured(iteration) || iterations++ > 0) {
            return;
        }
        try {
            startRecording();
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        } catch (InterruptedException interruption) {
            Thread.currentThread().interrupt();
        }
    }

    @Override
    @SuppressWarnings("rawtypes") // as JMH declares it
    public Collection<? extends Result> afterIteration(BenchmarkParams benchmark, IterationParams iteration, IterationResult result) {
        if (!isMeasured(iteration) || iterations < iteration.getCount()) {
            return Collections.emptyList();
        }
        iterations = 0;
        try {
            return Collections.singleton(new TextResult(finishRecording(benchmark), "stackweave"));
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        } catch (InterruptedException interruption) {
            Thread.currentThread().interrupt();
            return Collections.emptyList();
        }
    }

    @Override
    public Collection<String> addJVMInvokeOptions(BenchmarkParams benchmark) {
        return Collections.emptyList();
    }

    @Override
    public void beforeTrial(BenchmarkParams benchmark) {}

    @Override
    @SuppressWarnings("rawtypes") // as JMH declares it
    public Collection<? extends Result> afterTrial(BenchmarkResult result, long pid, File out, File err) {
        return Collections.emptyList();
    }

    @Override
    public boolean allowPrintOut() {
        return true;
    }

    @Override
    public boolean allowPrintErr() {
        return true;
    }
}
