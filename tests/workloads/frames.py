"""frames.py CASE SECONDS. `split` is 60, 30 and 10%, in calls so brief that a late read gives another stack."""

import sys
import threading
import time


def spin(turns):
    total = 0
    for i in range(1000, 1000 + turns):  # Numbers below 257 are cheaper.
        total = (total * 31 + i) % 1000003
    return total


def sixty(tenth):
    return spin(6 * tenth)


def thirty(tenth):
    return spin(3 * tenth)


def ten(tenth):
    return spin(tenth)


def split():
    tenth = 60 + time.monotonic_ns() % 83  # Rounds of one length could keep step with the sampling period.
    sixty(tenth)
    thirty(tenth)
    ten(tenth)


def lines():
    spin(300)
    spin(900)


class Größe:
    def __init__(self, number):
        self.rank = spin(300 + number)


def ranks():
    for number in range(5):
        yield Größe(number).rank


def nested():
    sorted(range(3), key=lambda _: max(ranks()))


def descend(depth):
    return descend(depth - 1) if depth else spin(30_000)


def call_red(function):
    function()


def call_blue(function):
    function()


def churn():
    """Each function is freed once it has run, and the next takes its place."""
    for call, colour in (call_red, "red"), (call_blue, "blue"):
        scope = {"spin": spin}
        exec(f"def {colour}_one(): spin(30_000)", scope)
        call(scope.pop(f"{colour}_one"))


def multiply():
    import numpy

    numpy.sort(numpy.random.rand(100_000))


def rest():
    time.sleep(600)


def blocked():
    threading.Thread(target=rest, daemon=True).start()
    rest()


def deep():
    descend(600)


work = globals()[sys.argv[1]]
if work is multiply:
    work()  # The import is slow.
end = time.monotonic() + float(sys.argv[2])
print("ready", flush=True)
while time.monotonic() < end:
    work()
