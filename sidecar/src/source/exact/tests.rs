//! The program in the real kernel, on a thread of this process. They need the rights for BPF, but no runtime.

use std::hint::black_box;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::*;
use crate::core::model::{AskStep, Base, Extent, Memory, Operation, Snapshot, Variable};
use crate::core::source::perf_event::PerfEvent;

/// `None` if the test is to be skipped.
fn exact() -> Option<Exact> {
    let refusal = match Exact::load(0, MAX_STACK) {
        Ok(exact) => return Some(exact),
        Err(refusal) => refusal.cause,
    };
    assert!(std::env::var_os("STACKWEAVE_NO_SKIPS").is_none(), "{refusal}");
    eprintln!("skipped: {refusal}");
    None
}

/// A sample of a busy thread, with the answers to asks that are set for that thread or, if not, for its process.
fn sample_with(mut exact: Exact, asks: &[Ask], is_for_thread: bool) -> Snapshot {
    let (is_done, (sender, started)) = (AtomicBool::new(false), std::sync::mpsc::channel());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            sender.send(nix::unistd::gettid().as_raw()).unwrap();
            while !is_done.load(Relaxed) {
                std::hint::spin_loop();
            }
        });
        let (pid, tid) = (std::process::id() as Pid, started.recv().unwrap());
        let has_room = exact.set(pid, is_for_thread.then_some(tid), asks);
        let channel = exact.channel().unwrap();
        let mut builder = perf::builder(&PerfEvent { exclude_kernel: true, ..PerfEvent::clock() });
        builder.observe_pid(tid).sample_period(1_000_000).attrs_mut().sig_data = channel.tag(false);
        let mut counter = builder.build().unwrap();
        channel.attach(&counter).unwrap();
        counter.enable().unwrap();
        let captured = std::iter::repeat_with(|| channel.receive()).find_map(|mut delivery| delivery.samples.pop());
        is_done.store(true, Relaxed);
        let captured = captured.unwrap();
        assert!(has_room);
        assert_eq!((captured.sample.pid, captured.sample.tid, captured.event_id), (pid, tid, counter.id()));
        captured.sample.snapshot().unwrap().clone()
    })
}

#[test]
fn an_ask_follows_a_compressed_pointer_to_an_object_of_any_length() {
    use Operation::{Add, And, Copy, Load32, Load64, Set, ShiftLeft, Subtract};
    let Some(exact) = exact() else { return };
    // Its first word is the object's index with a flag, and the object's own first word is where it ends.
    let mut heap: Vec<u64> = (0..8000).collect();
    let base = heap.as_ptr() as u64;
    heap[0] = u64::MAX << 31 | 100;
    heap[100] = base + 8 * 6100;
    let [object, length] = [0, 1].map(Variable);
    let ask = Ask(vec![
        AskStep::new(Load32 { otherwise: 7 }, object, Base::Zero, base as i64),
        AskStep::new(And, object, Base::Zero, 0xffff),
        AskStep::new(ShiftLeft, object, Base::Zero, 3),
        AskStep::new(Add, object, Base::Zero, base as i64),
        AskStep::new(Load64 { otherwise: 7 }, length, object, 0),
        AskStep::new(Subtract, length, object, 0),
        AskStep::new(Copy { otherwise: 7 }, length, object, 0),
    ]);
    let copy_at = |base| AskStep::new(Copy { otherwise: 3 }, length, base, 0);
    let of_registers =
        Ask(vec![AskStep::new(Set, length, Base::Zero, 8), copy_at(Base::ThreadPointer), copy_at(Base::StackPointer)]);
    let Snapshot { registers, stack, extent, answers, .. } = sample_with(exact, &[ask, of_registers], true);
    let words = [99, 101, 6099, 6100].map(|index| answers.u64(base + 8 * index));
    assert_eq!(words, [None, Some(101), Some(6099), None]);
    let sp = registers.get(crate::core::arch::SP).unwrap();
    assert_eq!((extent, answers.bytes(sp, 8).as_deref()), (Extent::Whole, Some(&stack[..8])));
    // The stack ends at the thread's descriptor, which starts with its own address.
    assert_eq!(answers.u64(sp + stack.len() as u64), Some(sp + stack.len() as u64));
    black_box(heap);
}

#[test]
fn an_ask_goes_on_past_a_bad_pointer_and_ends_though_it_would_loop() {
    use Operation::{Copy, IfEqual, Load64, Set};
    let Some(exact) = exact() else { return };
    let heap = vec![7u8; 100_000];
    let [length, word] = [0, 1].map(Variable);
    let ask = Ask(vec![
        AskStep::new(Load64 { otherwise: 2 }, word, Base::Zero, 8),
        AskStep::new(IfEqual { then: 5 }, word, word, 0),
        AskStep::new(Set, length, Base::Zero, 100_000),
        AskStep::new(Copy { otherwise: 5 }, length, Base::Zero, heap.as_ptr() as i64),
        AskStep::new(IfEqual { then: 3 }, word, word, 0),
    ]);
    let answers = sample_with(exact, &[ask], false).answers;
    assert_eq!(answers.size() >> 10, 256);
    assert_eq!(answers.bytes(heap.as_ptr() as u64, heap.len()), Some(heap));
}

#[test]
fn the_ring_grows_with_the_rate_up_to_a_bound() {
    let megabytes = [0, 99 * 2, 99 * 64, 5000 * 2, 5000 * 1024, u64::MAX].map(|rate| ring_size(rate) >> 20);
    assert_eq!(megabytes, [4, 4, 16, 16, 32, 32]);
}
