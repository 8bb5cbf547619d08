//! What stands on top of a wait's stack for its waker, as bcc's offwaketime folds it:
//!
//! ```text
//! the waiter's frames, root first ; -- ; the waker's frames, leaf first ; the waker's name
//! ```

use super::named::{Entry, NamedStack};
use crate::core::model::{Frame, Interrupt, Kind};
use crate::core::profile::Profile;

const SEPARATOR: &str = "--";
pub const TIMER: &str = "[timer]";
/// Where the kernel begins to serve an interrupt, on each processor and in older versions.
const INTERRUPT_ENTRIES: [&str; 7] = [
    "asm_sysvec_",
    "asm_common_interrupt",
    "asm_fred_entrypoint",
    "apic_timer_interrupt",
    "ret_from_intr",
    "el1h_64_irq",
    "el0t_64_irq",
];
const TIMERS: [&str; 5] = ["hrtimer_wakeup", "process_timeout", "timerfd_tmrproc", "posix_timer_fn", "it_real_fn"];
/// A thread runs the deferred work that it has caused itself from here, as when it sends to a local socket.
const OWN_DEFERRED_WORK: &str = "__local_bh_enable_ip";

/// Who is to be shown for a wake-up.
#[derive(Debug, PartialEq, Eq)]
pub enum Cause {
    Thread,
    /// It has so many of the kernel's frames. Those below are of whatever it has interrupted.
    Interrupt {
        name: &'static str,
        frames: usize,
    },
}

/// `kernel` has the names of the sample's frames there, innermost first.
pub fn cause(interrupt: Interrupt, kernel: &[String]) -> Cause {
    let entry = kernel.iter().position(|name| INTERRUPT_ENTRIES.iter().any(|entry| name.starts_with(entry)));
    let own = &kernel[..entry.map_or(kernel.len(), |entry| entry + 1)];
    let is_timer = own.iter().any(|name| TIMERS.contains(&name.as_str()));
    let is_own_work = !is_timer && own.iter().any(|name| name == OWN_DEFERRED_WORK);
    match interrupt {
        Interrupt::None => Cause::Thread,
        Interrupt::Soft if is_own_work => Cause::Thread,
        Interrupt::Soft | Interrupt::Hard => {
            Cause::Interrupt { name: if is_timer { TIMER } else { "[interrupt]" }, frames: own.len() }
        }
    }
}

/// How many of the innermost frames are those of the tracepoint itself.
pub fn tracing_frames(kernel: &[String]) -> usize {
    kernel.iter().take_while(|name| name.starts_with("perf_trace_") || name.starts_with("__traceiter_")).count()
}

/// Puts a waker on top of a wait, in the place of any earlier one.
pub fn join(wait: &mut NamedStack, waker: &NamedStack, name: &str, profile: &mut Profile) {
    let [separator, name] = [SEPARATOR, name].map(|text| Entry::Frame(profile.frame(Frame::new(text, Kind::Marker))));
    let earlier = wait.entries.iter().position(|entry| *entry == separator).map_or(0, |at| at + 1);
    let root_first = waker.entries.iter().rev().map(|entry| entry.reversed());
    wait.entries.splice(..earlier, [name].into_iter().chain(root_first).chain([separator]));
    wait.has_pending |= waker.has_pending;
    wait.flaws.unnamed = wait.flaws.unnamed.or(waker.flaws.unnamed);
    if wait.flaws.stop.is_none() {
        wait.flaws.stop = waker.flaws.stop;
        wait.flaws.extent = waker.flaws.extent;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interrupt_is_not_blamed_on_the_thread_that_it_has_met() {
        let of = |interrupt, names: &str| cause(interrupt, &names.split(' ').map(String::from).collect::<Vec<_>>());
        let timer = "try_to_wake_up hrtimer_wakeup asm_sysvec_apic_timer_interrupt __local_bh_enable_ip ksys_write";
        assert_eq!(of(Interrupt::Hard, timer), Cause::Interrupt { name: "[timer]", frames: 3 });
        let network = "try_to_wake_up tcp_v4_rcv asm_common_interrupt __local_bh_enable_ip ksys_write";
        assert_eq!(of(Interrupt::Soft, network), Cause::Interrupt { name: "[interrupt]", frames: 3 });
        assert_eq!(of(Interrupt::Soft, "try_to_wake_up tcp_v4_rcv __local_bh_enable_ip ksys_write"), Cause::Thread);
    }
}
