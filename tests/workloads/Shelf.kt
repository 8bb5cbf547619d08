inline fun grind(turns: Int): Long {
    var x = System.nanoTime() or 1
    for (turn in 0 until turns) x = (x xor (x shl 13)) / (turn or 1)
    return x
}

fun work(turns: Int) = grind(turns)
fun work(turns: Long, label: String) = grind(turns.toInt()) + label.length
fun count(numbers: IntArray) = numbers.count { it % 7 == 3 }

fun main(arguments: Array<String>) {
    val end = System.nanoTime() + (arguments[0].toDouble() * 1e9).toLong()
    val numbers = IntArray(200_000) { it }
    var sink = 0L
    println("ready")
    while (System.nanoTime() < end) sink += work(20_000) + work(20_000L, "long") + count(numbers)
    println("sink $sink")
}
