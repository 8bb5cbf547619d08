//! The stack of a thread that is blocked, taken without waking or stopping it.

use std::io::{ErrorKind, IoSliceMut};

use nix::sys::uio::{RemoteIoVec, process_vm_readv};

use super::exact::MAX_STACK;
use crate::core::advice::Advice;
use crate::core::arch::Cursor;
use crate::core::model::{Address, Arch, Extent, KernelStack, Pid, Sample, Snapshot, State, UserStack};
use crate::core::process::{Process, ProcessMemory};

const STEP: usize = 32 << 10;

/// Unlike `/proc/PID/mem`, this stops at the guard page above a stack.
fn read_stack(tid: Pid, sp: Address) -> Vec<u8> {
    let mut stack = Vec::new();
    while stack.len() < MAX_STACK as usize {
        let start = stack.len();
        stack.resize(start + STEP, 0);
        let remote = RemoteIoVec { base: (sp as usize).wrapping_add(start), len: STEP };
        let read =
            process_vm_readv(nix::unistd::Pid::from_raw(tid), &mut [IoSliceMut::new(&mut stack[start..])], &[remote]);
        stack.truncate(start + read.unwrap_or(0));
        if let Some(length) = Arch::HOST.below_descriptor(&stack[start..], sp.wrapping_add(start as u64)) {
            stack.truncate(start + length);
            break;
        }
        if read != Ok(STEP) {
            break;
        }
    }
    stack.shrink_to_fit();
    stack
}

/// The line of `/proc/PID/syscall` ends with the sp and the pc.
fn user_stack(tid: Pid, call: &str, turns: Option<u64>) -> Option<UserStack> {
    let mut words = call.split_whitespace().rev().map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
    let pc = words.next()??;
    let sp = words.next()??;
    if pc == 0 {
        return Some(UserStack::None);
    }
    let registers = Cursor::caller_on(Arch::HOST, pc, sp, None).registers;
    let stack = read_stack(tid, sp);
    let extent = if stack.len() < MAX_STACK as usize { Extent::Fixed } else { Extent::PastLimit };
    Some(UserStack::Copied(Snapshot { extent, turns, ..Snapshot::new(registers, stack) }))
}

/// The lines of `/proc/PID/stack` read `[<0>] do_nanosleep+0x6b/0x170`.
fn kernel_stack(text: &str) -> KernelStack {
    let function = |line: &str| Some(line.split(' ').nth(1)?.split('+').next()?.to_owned());
    let mut names: Vec<String> = text.lines().filter_map(function).collect();
    if names.is_empty() {
        return KernelStack::None;
    }
    // The kernel leaves out its scheduler's frames, where all waits end.
    names.insert(0, "schedule".into());
    KernelStack::Names(names)
}

/// It takes the right to attach a debugger, which Yama's `ptrace_scope` denies a user for all but the descendants.
pub fn check(process: Process) -> Result<(), Advice> {
    match ProcessMemory::open(process) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(Advice::new(
            "no permission to read the stacks of threads that are already waiting",
            format!("{}, or have stackweave launch the target", ProcessMemory::cure_for_refusal()),
        )),
        _ => Ok(()),
    }
}

/// `None` if the thread is running, or has run while it was being read.
pub fn capture(process: Process, tid: Pid) -> Option<Sample> {
    let read = |file| process.read(&format!("task/{tid}/{file}")).ok();
    let before = process.run_time(tid);
    let call = read("syscall")?;
    let sample = Sample {
        pid: process.0,
        tid,
        weight: 1,
        user: user_stack(tid, &call, before.map(|before| before.turns))?,
        kernel: kernel_stack(&read("stack").unwrap_or_default()),
        state: Some(if process.thread_state(tid)? == 'D' { State::Uninterruptible } else { State::Interruptible }),
        ..Sample::default()
    };
    (process.run_time(tid) == before && read("syscall")? == call).then_some(sample)
}
