//! Which frames of a stack are the program's own, and not those of the kernel, a runtime or a standard library.

use super::spelling::UNMOUNTED_ROOT;
use crate::core::model::{Frame, Kind};
use crate::core::profile::Metric;

const JAVA_PLATFORM: [&str; 7] = ["java.", "javax.", "jdk.", "sun.", "com.sun.", "kotlin.", "scala."];
/// The C library's and the C++ library's files.
const SYSTEM_LIBRARIES: [&str; 7] = ["libc.", "libc-", "libpthread", "libstdc++", "libc++", "ld-", "[vdso"];
/// Of Go's, Rust's and C++'s libraries, which are linked into the program.
const LINKED_PLATFORM: [&str; 9] =
    ["runtime.", "runtime/", "syscall.", "internal/", "time.Sleep", "std::", "<std::", "core::", "__gthread"];

fn starts_with_any(text: &str, starts: &[&str]) -> bool {
    starts.iter().any(|start| text.starts_with(start))
}

/// The higher, the more it tells a program's author.
pub fn rank(frame: &Frame) -> u8 {
    let name = frame.name.as_str();
    let is_platform = match frame.kind {
        Kind::Kernel | Kind::Marker => return 0,
        Kind::Java => starts_with_any(name, &JAVA_PLATFORM) || name.contains("$$Lambda"),
        Kind::JavaScript => name.contains(" node:"),
        // Python's frames have a place in their names, and stubs have none.
        Kind::Jit if !name.contains(':') => return 1,
        Kind::Jit => name.contains("/lib/python3") && !name.contains("-packages/") || name.contains("<frozen "),
        Kind::Native => {
            let library = frame.library.as_ref().map_or("", |library| library.name());
            let is_system = starts_with_any(library, &SYSTEM_LIBRARIES) || starts_with_any(name, &LINKED_PLATFORM);
            return if is_system || name == "_start" { 1 } else { 2 };
        }
    };
    if is_platform { 3 } else { 4 }
}

/// The index of the frame that has a stack's self weight, root first. That is its last, but for a wait: all of those
/// end in the scheduler, so it is the last of the program's own.
pub fn self_index<'a>(stack: impl Iterator<Item = &'a Frame> + Clone, metric: &Metric) -> Option<usize> {
    let is_waiting = |frame: &Frame| {
        frame.kind == Kind::Kernel && frame.name == "schedule"
            || frame.kind == Kind::Marker && frame.name == UNMOUNTED_ROOT
    };
    let is_wait = match metric.name.as_str() {
        "offcpu" | "block_duration" => true,
        "wall" | "stall" | "ttsp" => stack.clone().any(is_waiting),
        _ => false,
    };
    if !is_wait {
        return stack.count().checked_sub(1);
    }
    let waiter = stack.take_while(|frame| frame.kind != Kind::Marker || frame.name != "--");
    waiter.enumerate().max_by_key(|(_, frame)| rank(frame)).map(|(index, _)| index)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_s_self_time_is_that_of_the_program_s_last_frame() {
        use Kind::{Java, JavaScript, Kernel, Marker, Native};
        let own = |event, stack: &[(&'static str, Kind)]| {
            let frames: Vec<Frame> = stack.iter().map(|(name, kind)| Frame::new(*name, *kind)).collect();
            stack[self_index(frames.iter(), &Metric::new(event, "microseconds")).unwrap()].0
        };
        let parked =
            [("Shop.take", Java), ("jdk.internal.misc.Unsafe.park", Java), ("park", Native), ("schedule", Kernel)];
        assert_eq!(["offcpu", "wall", "cpu"].map(|event| own(event, &parked)), ["Shop.take", "Shop.take", "schedule"]);
        assert_eq!(own("wall", &parked[..3]), "park");
        assert_eq!(own("offcpu", &parked[1..]), "jdk.internal.misc.Unsafe.park");
        assert_eq!(own("offcpu", &[&parked[..], &[("--", Marker), ("Shop.put", Java)]].concat()), "Shop.take");
        assert_eq!(
            own("offcpu", &[("run /a.js:1", JavaScript), ("spawnSync node:child_process:8", JavaScript)]),
            "run /a.js:1"
        );
    }
}
