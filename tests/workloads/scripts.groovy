// Compiles and runs scripts without end, so that classes are loaded and unloaded, and exceptions fly.
println 'ready'
for (int round = 0; ; round++) {
    def script = new GroovyShell().parse("(1..300).collect { it * $round }.groupBy { it % 7 }.collect { k, v -> v.sum() / k }")
    20.times {
        try { script.run() } catch (ArithmeticException ignored) { }
    }
}
