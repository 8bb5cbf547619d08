//! Records the tapes in `tests/tapes`: all, or those whose names are given. Each shape is read off its workload's source.

use stackweave::testing::tape::{Capture, Wanted, record};
use stackweave_tests::process::Scratch;
use stackweave_tests::tools::{JDKS, Line, NODES, PYTHONS, checkout, java, node, python, tool, words, workload};

const ANY: &[u8] = &[];
const IS_ARM: bool = cfg!(target_arch = "aarch64");
/// QEMU interrupts only after a branch. The `nop` at an entry, or `push rbp`
const SAVE_FP: &[u8] = if IS_ARM { &[0x1f, 0x20, 0x03, 0xd5] } else { &[0x55] };
/// `ret`, or `pop rbp`
const DROP_FRAME: &[u8] = if IS_ARM { &[0xc0, 0x03, 0x5f, 0xd6] } else { &[0x5d] };
/// `push rbp`
const ENTER: &[u8] = if IS_ARM { ANY } else { &[0x55] };
/// `paciasp`, or `push rbx`
const HALF_FRAME: &[u8] = if IS_ARM { &[0x3f, 0x23, 0x03, 0xd5] } else { &[0x53] };
/// `clone` and `start_thread`, which a stripped libc may not name.
const THREAD_START: &str = r"(\[libc.so.6]|clone3?|__clone);(\[libc.so.6]|start_thread)(;ThreadJavaMain)?";

const INLINING: &str = "function mix(x, i) { return (x * 31 + i) % 1000003; }
function fold(turns) { let x = 0; for (let i = 0; i < turns; i++) x = mix(x, i); return x; }
console.log('ready'); for (;;) fold(1000);";

struct Recipe {
    name: String,
    line: Line,
    capture: Capture,
    wanted: Vec<Wanted>,
}

/// `below` is the rest of the stack. In it a name's dots and brackets stand for themselves.
fn wanted(kind: &'static str, instruction: &'static [u8], below: &str, leaf: &str) -> Wanted {
    let below = below.replace("_[", r"_\[");
    Wanted { kind, leaf: leaf.into(), instruction, shape: format!("{below};(?:{leaf})") }
}

fn of_jdk(version: u32) -> Recipe {
    let commands = ["quiet", "dontinline,Shapes::*", "exclude,Shapes::interpreted*", "exclude,Shapes::main"];
    let commands = commands.into_iter().chain(["inline,Shapes::inlined*"]);
    let flags: Vec<String> = commands.map(|command| format!("-XX:CompileCommand={command}")).collect();
    let flags = format!("-Xbatch -XX:+UnlockDiagnosticVMOptions -XX:+DebugNonSafepoints {}", flags.join(" "));
    let in_main = |rest: &str| format!(r"{THREAD_START};JavaMain;.*;call_stub;Shapes.main_[0]{rest}");
    let held =
        format!(r"{THREAD_START};.*;call_stub;Shapes\$Holder.run_[0];Shapes.interpretedHolder_[0];Shapes.victim_[j]");
    let wanted = vec![
        wanted("interpreter", ANY, &in_main(";Shapes.interpretedCaller_[0]"), r"Shapes.interpretedLeaf_\[0\]"),
        wanted("inlined", ANY, &in_main(";Shapes.inliner_[j];Shapes.inlinedOuter_[i]"), r"Shapes.inlinedInner_\[i\]"),
        wanted("prologue", SAVE_FP, &in_main(";Shapes.compiledCaller_[j]"), r"Shapes.relay_\[j\]"),
        wanted("epilogue", DROP_FRAME, &in_main(";Shapes.compiledCaller_[j]"), r"Shapes.relay_\[j\]"),
        wanted("stub", ANY, &in_main(";Shapes.copier_[j]"), r"\w*arraycopy\w*"),
        wanted("adapter", ANY, &in_main(""), r"Shapes.interpretedCaller_\[0\];I2C/C2I adapters"),
        wanted("deoptimised", ANY, &format!("{held};Shapes.hold_[.]"), r"Shapes.spin_\[j\]"),
        wanted(
            "native",
            ANY,
            &in_main(";Shapes.reader_[j];(java.io.FileInputStream.read_[.];)+java.io.FileInputStream.readBytes_[j].*"),
            r"jni_SetByteArrayRegion(;.*)?",
        ),
    ];
    Recipe {
        name: format!("jdk{version}"),
        line: java(version, &format!("{flags} Shapes")),
        capture: Capture::Perf,
        wanted,
    }
}

fn of_node(version: u32) -> Recipe {
    let flags = "--allow-natives-syntax --no-turbo-inlining --no-maglev --sparkplug";
    let mut line = node(version, &format!("{flags} --baseline-batch-compilation-threshold=1000000000 -e"));
    line.push(std::fs::read_to_string(workload("shapes.js")).expect("the workloads are built"));
    // Debian's Node, which is the one on aarch64, has no symbols for its builtins.
    let [handler, search] =
        if IS_ARM { [r"\[libnode[^;]*"; 2] } else { [r"Builtins_\w+Handler", "Builtins_ArrayPrototypeLastIndexOf"] };
    let victim = r"_start;.*start \S+_[0];victim \S+_[j]";
    let in_hold = |rest: &str| format!(r"{victim};hold \S+_[0]{rest}");
    let wanted = vec![
        wanted("interpreter", ANY, &in_hold(r";interpreted \S+_[0]"), &format!(r"interpretedLeaf \S+_\[0\];{handler}")),
        wanted("baseline", ANY, &in_hold(""), r"baseline \S+_\[1\]"),
        wanted("optimised", ANY, &in_hold(r";optimised \S+_[j]"), r"tiny \S+_\[j\]"),
        wanted("prologue", ENTER, &in_hold(""), r"optimised \S+_\[j\];tiny \S+_\[j\]"),
        wanted("stub", ANY, &in_hold(""), &format!(r"searcher \S+_\[0\];{search}")),
        wanted("deoptimised", ANY, victim, &format!(r"hold \S+_\[0\];{handler}")),
    ];
    Recipe { name: format!("node{version}"), line, capture: Capture::Perf, wanted }
}

fn of_inlining() -> Recipe {
    let line = [node(26, "-e"), vec![INLINING.into()]].concat();
    let wanted = vec![wanted("inlined", ANY, r"_start;.*;fold \S+", r"mix \S+_\[i\]")];
    Recipe { name: "node26-inlined".into(), line, capture: Capture::Exact, wanted }
}

/// Go fetches the release, builds the workload with it and then becomes that.
fn of_go(release: &str) -> Recipe {
    let script = format!(
        "PATH=$PATH:{} GOTOOLCHAIN=go{release} CGO_ENABLED=1 CC=cc go build -trimpath -ldflags=-w -o known {} && exec ./known switches 600",
        tool("go/bin"),
        checkout().join("tests/workloads/known.go").display()
    );
    let in_main = |rest: &str| format!("runtime.goexit;runtime.main;main.main;{rest}");
    let callback = "[^;]*;main._Cfunc_c_relay;runtime.cgocall;runtime.asmcgocall;[^;]*;c_relay;inCallback;crosscall2;.*main.inCallback";
    let wanted = vec![
        wanted("inlined", ANY, &in_main(".*"), r"main.spin;main.step_\[i\]"),
        wanted("callback", ANY, &in_main(&format!("{callback}.*{callback}.*")), r"main.spin(;main.step_\[i\])?"),
        wanted("C", ANY, &in_main(&format!("{callback}.*;runtime.asmcgocall;[^;]*")), "c_spin"),
        wanted(
            "vDSO",
            ANY,
            &in_main("main.tellTime;time.Now(;time.runtimeNow)?"),
            r"time.now;(runtime.walltime;)?\[unknown\]",
        ),
        wanted(
            "growth",
            ANY,
            "runtime.goexit;main.grow.func1(;main.descend)+;runtime.morestack;runtime.newstack",
            "runtime.copystack;.*",
        ),
    ];
    let name = format!("go{}", release[..4].replace('.', "_"));
    Recipe { name, line: [words("sh -c"), vec![script]].concat(), capture: Capture::Exact, wanted }
}

fn of_python(minor: u32) -> Recipe {
    let callers =
        r"_start;.*;<module> \S+;nested \S+;.*;nested.<locals>.<lambda> \S+;.*;ranks \S+;(.*;)?Größe.__init__ \S+";
    let wanted = vec![
        wanted("interpreter", ANY, callers, r"spin \S+"),
        wanted("below C", ANY, callers, if IS_ARM { r"spin \S+;[^;]+" } else { r"spin \S+;\w+;\w+" }),
    ];
    let script = "import sys; exec(compile(open(sys.argv.pop(1)).read(), 'frames.py', 'exec'))";
    let line =
        [python(minor, "-c"), vec![script.into()], words(&format!("{} nested 600", workload("frames.py")))].concat();
    Recipe { name: format!("python{minor}"), line, capture: Capture::Exact, wanted }
}

fn of_native_code() -> Recipe {
    let in_main = |rest: &str| format!("_start;[^;]*;[^;]*;main{rest}");
    let wanted = vec![
        wanted("prologue", HALF_FRAME, &in_main(";caller"), "framed"),
        wanted("signal frame", ANY, &in_main(""), "interrupted;[^;]*;handler;in_handler"),
        wanted("PLT", ANY, &in_main(";caller;framed"), "labs@plt"),
    ];
    Recipe { name: "native".into(), line: vec![workload("shapes")], capture: Capture::Perf, wanted }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let names: Vec<String> = std::env::args().skip(1).collect();
    let mut recipes: Vec<Recipe> = JDKS.map(of_jdk).into_iter().chain(NODES.map(of_node)).collect();
    recipes.extend(["1.21.13", "1.27.5"].map(of_go).into_iter().chain(PYTHONS.map(of_python)));
    recipes.extend([of_inlining(), of_native_code()]);
    if IS_ARM {
        let go = Recipe {
            name: "go".into(),
            line: words(&format!("{} switches 6000", workload("known-go-pie"))),
            ..of_go("1.26")
        };
        recipes = vec![of_jdk(21), of_jdk(25), of_node(20), go, of_python(13), of_native_code()];
        for recipe in &mut recipes {
            recipe.name += "-aarch64";
        }
    }
    let dir = std::env::var_os("STACKWEAVE_EXCHANGE").map_or(checkout().join("tests/tapes"), Into::into);
    std::fs::create_dir_all(&dir)?;
    if let Some(unknown) = names.iter().find(|name| recipes.iter().all(|recipe| recipe.name != **name)) {
        return Err(format!("there is no recipe for `{unknown}`").into());
    }
    for Recipe { name, line, capture, wanted } in recipes {
        if !names.is_empty() && !names.contains(&name) {
            continue;
        }
        let scratch = Scratch::default();
        let workload = scratch.ready(&line);
        let (tape, stacks) = record(workload.pid(), capture, &wanted).map_err(|error| format!("{name}: {error:#}"))?;
        let path = dir.join(&name);
        let lines = wanted.iter().zip(stacks).map(|(wanted, stack)| format!("{}: {stack}\n", wanted.kind));
        std::fs::write(path.with_extension("tape"), tape.to_bytes()?)?;
        std::fs::write(path.with_extension("txt"), lines.collect::<String>())?;
        println!("wrote {}.tape", path.display());
    }
    Ok(())
}
