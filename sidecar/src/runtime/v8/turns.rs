//! The turns of one thread's event loop. It does no I/O.
//!
//! A turn lasts from one return of libuv's `epoll_pwait` to its next call. `execFileSync` and its kin run a loop of their
//! own inside a turn (`SyncProcessRunner` in src/spawn_sync.cc), with another descriptor and deeper in the stack.

use std::ops::Range;
use std::time::Duration;

use crate::core::model::{Address, Timestamp};

#[derive(Clone, Copy)]
pub struct Turn {
    pub since: Timestamp,
    /// Up to here it has been told as a stall.
    pub told_until: Timestamp,
    /// When its thread's stack was last looked at.
    pub last_look: Timestamp,
    /// Whether its thread, a worker's, was in a futex then.
    pub was_parked: bool,
}

impl Turn {
    pub fn new(since: Timestamp) -> Self {
        Self { since, told_until: since, last_look: since, was_parked: false }
    }

    /// What has not been told of it, if it is a stall by now.
    pub fn take_untold(&mut self, now: Timestamp, shortest: Duration) -> Option<Range<Timestamp>> {
        (now - self.since >= shortest && now > self.told_until)
            .then(|| std::mem::replace(&mut self.told_until, now)..now)
    }
}

#[derive(Default)]
pub struct EventLoop {
    pub turn: Option<Turn>,
    /// Those of the outermost loop that has been seen.
    sp: Address,
    descriptor: Option<u64>,
    is_in_inner_loop: bool,
}

impl EventLoop {
    /// Returns the turn that this ends.
    pub fn begin_poll(&mut self, sp: Address, descriptor: u64) -> Option<Turn> {
        self.is_in_inner_loop = sp < self.sp && self.descriptor != Some(descriptor);
        if self.is_in_inner_loop {
            return None;
        }
        self.sp = sp;
        self.descriptor = Some(descriptor);
        self.turn.take()
    }

    pub fn end_poll(&mut self, sp: Address, time: Timestamp) {
        if !std::mem::take(&mut self.is_in_inner_loop) {
            self.sp = sp;
            self.turn = Some(Turn::new(time));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(milliseconds: u64) -> Timestamp {
        Timestamp::BOOT + Duration::from_millis(milliseconds)
    }

    #[test]
    fn an_inner_loop_is_a_part_of_its_turn_even_of_the_first() {
        let mut event_loop = EventLoop::default();
        event_loop.end_poll(0x9000, at(10));
        assert!(event_loop.begin_poll(0x5000, 21).is_none());
        event_loop.end_poll(0x5000, at(200));
        assert_eq!(event_loop.begin_poll(0x9000, 13).unwrap().since, at(10));
        event_loop.end_poll(0x9000, at(300));
        assert_eq!(event_loop.begin_poll(0x8f00, 13).unwrap().since, at(300));
    }

    #[test]
    fn each_part_of_a_long_turn_is_told_once() {
        let mut turn = Turn::new(at(10));
        let parts = [40, 70, 75].map(|now| turn.take_untold(at(now), Duration::from_millis(50)));
        assert_eq!(parts, [None, Some(at(10)..at(70)), Some(at(70)..at(75))]);
    }
}
