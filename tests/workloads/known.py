"""Python frames, or with `wasm` those of wasmtime. Usage: python -X perf known.py CASE SECONDS."""

import sys
import time

SPIN = """(module
  (func $spin (param $n i32) (loop (br_if 0 (local.tee $n (i32.sub (local.get $n) (i32.const 1))))))
  (func $outer (export "outer") (call $spin (i32.const 5000000))))"""


def inner():
    return sum(i * i for i in range(5000))


def outer():
    return inner()


def in_wasmtime():
    import wasmtime

    config = wasmtime.Config()
    config.profiler = "jitdump"
    store = wasmtime.Store(wasmtime.Engine(config))
    function = wasmtime.Instance(store, wasmtime.Module(store.engine, SPIN), []).exports(store)["outer"]
    return lambda: function(store)


work = in_wasmtime() if sys.argv[1] == "wasm" else outer
end = time.monotonic() + float(sys.argv[2])
print("ready", flush=True)
while time.monotonic() < end:
    work()
