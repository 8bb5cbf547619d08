package shop;

import org.openjdk.jmh.annotations.Benchmark;
import org.openjdk.jmh.annotations.CompilerControl;
import org.openjdk.jmh.annotations.Level;
import org.openjdk.jmh.annotations.Param;
import org.openjdk.jmh.annotations.Scope;
import org.openjdk.jmh.annotations.Setup;
import org.openjdk.jmh.annotations.State;
import org.openjdk.jmh.infra.IterationParams;
import org.openjdk.jmh.runner.IterationType;

/** A JMH benchmark that runs one method while it warms up, and another while it is measured. */
@State(Scope.Thread)
public class Measured {
    @Param({"1000", "2000"})
    int turns;
    boolean isWarmingUp;

    @Setup(Level.Iteration)
    public void look(IterationParams iteration) { isWarmingUp = iteration.getType() == IterationType.WARMUP; }

    // Inlined, the two would share instructions, which C2's debug information gives to either.
    @CompilerControl(CompilerControl.Mode.DONT_INLINE)
    long warmUp(long x) { for (int i = 0; i < turns; i++) x ^= x << 13 ^ x >>> 7; return x; }

    @CompilerControl(CompilerControl.Mode.DONT_INLINE)
    long measure(long x) { for (int i = 0; i < turns; i++) x ^= x << 17 ^ x >>> 9; return x; }

    @Benchmark
    public long work() { return isWarmingUp ? warmUp(turns) : measure(turns); }
}
