//! Where the VM keeps its generated code.

use std::ops::Range;

use super::layout;
use super::structs::Structs;
use crate::core::model::Memory;

const FREE_SEGMENT: u8 = 0xff;
/// A trimmed blob keeps less than a segment of spare room, and `CodeCacheSegmentSize` is at most 1,024.
const MAX_SPARE_ROOM: i32 = 4096;

struct Heap {
    range: Range<u64>,
    /// A byte for each segment, which tells how many segments to go back towards the start of its block.
    segment_map: u64,
    shift: u32,
}

/// Where the VM's generated code lies. It stays put for the VM's life.
pub struct Places {
    heaps: Vec<Heap>,
    pub all: Range<u64>,
    pub interpreter: Range<u64>,
    /// Where a Java method returns to when native code has called it.
    pub call_stub_return: u64,
}

/// The VM reserves more room for its interpreter than that takes, and from JDK 10 gives the rest to other code
/// (`StubQueue::deallocate_unused_tail`). Until JDK 20 its first thread joins the list after that, and from 21 before
/// (`Threads::create_vm`).
fn is_interpreter_final(version: u32, threads: i32, size: i32, used: i32) -> bool {
    threads > 0 && used > 0 && (version < 21 || size.saturating_sub(used) < MAX_SPARE_ROOM)
}

impl Places {
    /// `None` until the VM has generated its interpreter.
    pub fn read(structs: &Structs, memory: &dyn Memory) -> Option<Self> {
        let field = |object: u64, name: &str| Some(object.wrapping_add(structs.find(name)?));
        let heap = |heap: u64| {
            let bound = |space, name| memory.u64(field(field(heap, space)?, name)?);
            let (start, end) = (
                bound("CodeHeap::_memory", "VirtualSpace::_low")?,
                bound("CodeHeap::_memory", "VirtualSpace::_high_boundary")?,
            );
            let shift =
                memory.i32(field(heap, "CodeHeap::_log2_segment_size")?).filter(|shift| (4..16).contains(shift))?;
            Some(Heap {
                range: start..end,
                segment_map: bound("CodeHeap::_segmap", "VirtualSpace::_low")?,
                shift: shift as u32,
            })
        };
        let queue = memory.u64(structs.find("AbstractInterpreter::_code")?)?;
        let start = memory.u64(field(queue, "StubQueue::_stub_buffer")?).filter(|start| *start != 0)?;
        let size = memory.i32(field(queue, "StubQueue::_buffer_limit")?)?;
        let used = memory.i32(field(queue, "StubQueue::_queue_end")?)?;
        let call_stub_return =
            memory.u64(structs.find("StubRoutines::_call_stub_return_address")?).filter(|at| *at != 0)?;
        let threads = memory.i32(structs.find("Threads::_number_of_threads")?)?;
        if !is_interpreter_final(layout::version(structs, memory)?, threads, size, used) {
            return None;
        }
        let heaps: Vec<Heap> = layout::code_heaps(structs, memory)?.into_iter().map(heap).collect::<Option<_>>()?;
        let all = heaps.iter().map(|heap| heap.range.start).min()?..heaps.iter().map(|heap| heap.range.end).max()?;
        Some(Self { heaps, all, interpreter: start..start.checked_add(size.try_into().ok()?)?, call_stub_return })
    }

    /// The start of the block of the code cache that holds `pc`.
    pub fn block(&self, pc: u64, memory: &dyn Memory) -> Option<u64> {
        let heap = self.heaps.iter().find(|heap| heap.range.contains(&pc))?;
        let mut segment = (pc - heap.range.start) >> heap.shift;
        for _ in 0..1 << 14 {
            match memory.u8(heap.segment_map.wrapping_add(segment))? {
                0 => return Some(heap.range.start + (segment << heap.shift)),
                FREE_SEGMENT => return None,
                back => segment = segment.checked_sub(back.into())?,
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interpreter_is_not_final_while_it_has_room_to_give_back() {
        let (reserved, used, trimmed) = (274_432, 95_200, 95_296);
        assert!(!is_interpreter_final(21, 1, reserved, used / 2));
        assert!(!is_interpreter_final(21, 1, reserved, used));
        assert!(is_interpreter_final(21, 1, trimmed, used));
        // JDK 8 keeps all of it.
        assert!(!is_interpreter_final(8, 0, reserved, used));
        assert!(is_interpreter_final(8, 1, reserved, used));
    }
}
