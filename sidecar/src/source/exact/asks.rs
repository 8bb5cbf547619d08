//! Asks as capture.bpf.c reads them.

use aya::Pod;
use aya::maps::{HashMap, MapData};
use rustc_hash::{FxHashMap, FxHashSet};
use stackweave_wire::ask::Step;

use crate::core::model::{Ask, Pid};

const MAX_STEPS: usize = 256;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Steps {
    length: u64,
    steps: [Step; MAX_STEPS],
}

// SAFETY: it is made of integers, with no padding.
unsafe impl Pod for Steps {}

/// A pid, and a thread's id or 0.
pub type Asker = [Pid; 2];

impl Steps {
    fn of(asks: &[Ask]) -> Option<Self> {
        let mut all = Self { length: 0, steps: [Step::default(); MAX_STEPS] };
        for step in asks.iter().flat_map(Ask::encode) {
            *all.steps.get_mut(all.length as usize)? = step;
            all.length += 1;
        }
        Some(all)
    }
}

pub struct AskTable {
    map: HashMap<MapData, Asker, Steps>,
    /// By process, the threads that have an entry.
    entered: FxHashMap<Pid, FxHashSet<Pid>>,
}

impl AskTable {
    pub fn new(map: HashMap<MapData, Asker, Steps>) -> Self {
        Self { map, entered: FxHashMap::default() }
    }

    pub fn set(&mut self, pid: Pid, thread: Option<Pid>, asks: &[Ask]) -> bool {
        let tid = thread.unwrap_or(0);
        let has_room = Steps::of(asks).is_some_and(|steps| self.map.insert([pid, tid], steps, 0).is_ok());
        if has_room {
            self.entered.entry(pid).or_default().insert(tid);
        }
        has_room
    }

    pub fn clear(&mut self, pid: Pid) {
        for tid in self.entered.remove(&pid).unwrap_or_default() {
            // It fails only for a key that is not there.
            let _ = self.map.remove(&[pid, tid]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::model::{AskStep, Base, Operation, Variable};

    #[test]
    fn each_ask_jumps_within_itself_and_too_many_steps_are_refused() {
        let step = |operation| AskStep::new(operation, Variable(1), Base::FramePointer, -8);
        let ask = Ask(vec![step(Operation::Load64 { otherwise: 2 }), step(Operation::IfBelow { then: 0 })]);
        let both = Steps::of(&[ask.clone(), ask.clone()]).unwrap();
        let encoded =
            [(6, 2), (9, -1), (6, 2), (9, -1)].map(|(number, jump)| Step::new(number, 1, 13, jump, -8i64 as u64));
        assert_eq!(both.steps[..both.length as usize], encoded);
        assert!(Steps::of(&vec![ask.clone(); 128]).is_some() && Steps::of(&vec![ask; 129]).is_none());
    }
}
