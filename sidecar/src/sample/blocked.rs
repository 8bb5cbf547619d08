//! The stack of a thread that is blocked, taken without waking or stopping it.

use std::io::IoSliceMut;

use nix::sys::uio::{RemoteIoVec, process_vm_readv};

use super::{Sample, State};
use crate::target::{Pid, Process};
use crate::unwind::x86_64::{IP, Registers, SP};

const MAX_STACK: usize = 512 << 10;
const STEP: usize = 32 << 10;

/// Nanoseconds on a CPU, and the number of times that it got one.
pub fn run_time(process: Process, tid: Pid) -> Option<(u64, u64)> {
    let text = process.read(&format!("task/{tid}/schedstat")).ok()?;
    let mut numbers = text.split_whitespace().flat_map(str::parse);
    Some((numbers.next()?, numbers.nth(1)?))
}

/// The letter that `ps` shows.
pub fn state_letter(process: Process, tid: Pid) -> Option<char> {
    process.read(&format!("task/{tid}/stat")).ok()?.rsplit_once(") ")?.1.chars().next()
}

/// Unlike `/proc/PID/mem`, this stops at the guard page above a stack.
fn read_stack(tid: Pid, sp: u64) -> Vec<u8> {
    let mut stack = Vec::new();
    while stack.len() < MAX_STACK {
        let start = stack.len();
        stack.resize(start + STEP, 0);
        let remote = RemoteIoVec { base: (sp as usize).wrapping_add(start), len: STEP };
        let read =
            process_vm_readv(nix::unistd::Pid::from_raw(tid), &mut [IoSliceMut::new(&mut stack[start..])], &[remote]);
        stack.truncate(start + read.unwrap_or(0));
        if read != Ok(STEP) {
            break;
        }
    }
    stack.shrink_to_fit();
    stack
}

/// `None` if the thread is running, or has run while it was being read.
pub fn capture(process: Process, tid: Pid) -> Option<Sample> {
    let (before, read) = (run_time(process, tid), |file| process.read(&format!("task/{tid}/{file}")).ok());
    // The line ends with the sp and the pc.
    let call = read("syscall")?;
    let mut words = call.split_whitespace().rev().map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
    let (pc, sp, mut registers) = (words.next()??, words.next()??, Registers::default());
    registers.set(IP, Some(pc));
    registers.set(SP, Some(sp));
    // Lines read `[<0>] do_nanosleep+0x6b/0x170`. The kernel leaves out its scheduler's frames, where all waits end.
    let function = |line: &str| Some(line.split(' ').nth(1)?.split('+').next()?.to_owned());
    let callers: Vec<String> = read("stack").unwrap_or_default().lines().filter_map(function).collect();
    let scheduler = ["schedule"].into_iter().filter(|_| !callers.is_empty()).map(String::from);
    let sample = Sample {
        pid: process.0,
        tid,
        weight: 1,
        state: Some(if state_letter(process, tid)? == 'D' { State::Uninterruptible } else { State::Interruptible }),
        kernel_names: scheduler.chain(callers.iter().cloned()).collect(),
        registers: (pc != 0).then_some(registers),
        stack: read_stack(tid, sp),
        ..Sample::default()
    };
    (run_time(process, tid) == before && read("syscall")? == call).then_some(sample)
}
