//! Asks as capture.bpf.c reads them.

use aya::Pod;
use aya::maps::{HashMap, MapData};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::core::model::{Ask, AskStep, Base, Operation, Pid};

const MAX_STEPS: usize = 48;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
struct Step {
    operation: u8,
    subject: u8,
    base: u8,
    jump: i8,
    unused: u32,
    offset: i64,
}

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

fn encode(step: &AskStep, index: usize) -> Step {
    let (operation, target) = match step.operation {
        Operation::Set => (0, index),
        Operation::Add => (1, index),
        Operation::Subtract => (2, index),
        Operation::And => (3, index),
        Operation::ShiftLeft => (4, index),
        Operation::Load32 { otherwise } => (5, otherwise),
        Operation::Load64 { otherwise } => (6, otherwise),
        Operation::Copy { otherwise } => (7, otherwise),
        Operation::IfEqual { then } => (8, then),
        Operation::IfBelow { then } => (9, then),
    };
    let base = match step.base {
        Base::Variable(variable) => variable.0,
        Base::Zero => 8,
        Base::StackPointer => 9,
        Base::FramePointer => 10,
        Base::ProgramCounter => 11,
        Base::ThreadPointer => 12,
    };
    let jump = target.wrapping_sub(index) as i8;
    Step { operation, subject: step.subject.0, base, jump, unused: 0, offset: step.offset }
}

impl Steps {
    /// Jumps count from their own step, so the end of one ask is the start of the next.
    fn of(asks: &[Ask]) -> Option<Self> {
        let mut all = Self { length: 0, steps: [Step::default(); MAX_STEPS] };
        for (index, step) in asks.iter().flat_map(|ask| ask.0.iter().enumerate()) {
            *all.steps.get_mut(all.length as usize)? = encode(step, index);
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
    use crate::core::model::Variable;

    #[test]
    fn each_ask_jumps_within_itself_and_too_many_steps_are_refused() {
        let step = |operation| AskStep::new(operation, Variable(1), Base::FramePointer, -8);
        let ask = Ask(vec![step(Operation::Load64 { otherwise: 2 }), step(Operation::IfBelow { then: 0 })]);
        let both = Steps::of(&[ask.clone(), ask.clone()]).unwrap();
        let jumps: Vec<i8> = both.steps[..both.length as usize].iter().map(|step| step.jump).collect();
        assert_eq!(jumps, [2, -1, 2, -1]);
        assert!(Steps::of(&vec![ask.clone(); 24]).is_some() && Steps::of(&vec![ask; 25]).is_none());
    }
}
