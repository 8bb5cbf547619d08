//! Frames in the heap (stackChunkFrameStream.inline.hpp). They have their usual shapes, but what an interpreted one
//! holds of addresses in the stack, and the saved fp that leads to it, count words from where they stand.

use super::{Walker, push};
use crate::core::model::{Address, RawFrame, Stop};
use crate::core::runtime::hotspot::frame::{SAVED_BELOW_SP, SENDER_SP_SLOT};
use crate::core::runtime::hotspot::virtual_threads::{Chunk, FrozenStack};
use crate::core::unwind::Walk;

const OLDEST: &str = "jdk.internal.vm.Continuation.enter";
const YIELDING: &str = "jdk.internal.vm.Continuation.yield0";

/// A frame's two stack pointers. They differ where an interpreted callee has made room for its locals.
#[derive(Clone, Copy)]
struct Position {
    sp: Address,
    unextended_sp: Address,
}

impl Walker {
    /// Pushes one frame, and returns where its caller is. `None` if it was the chunk's oldest.
    fn frozen_frame(&mut self, walk: &mut Walk<'_>, at: Position, chunk: &Chunk) -> Result<Option<Position>, Stop> {
        let stack = walk.stack;
        let pc = self.layout.frame.return_address(&stack, at.sp)?;
        if self.code.places.interpreter.contains(&pc) {
            let relative = |base: Address, slot| Ok(base.wrapping_add(stack.slot(base, slot)?.wrapping_mul(8)));
            let fp = relative(at.sp.wrapping_sub(SAVED_BELOW_SP), 0)?;
            let method = self.interpreted_frame(walk, fp, None)?;
            walk.frames.push(RawFrame::Runtime(method));
            if relative(fp, self.layout.frame.locals_slot)?.saturating_add(8) >= chunk.bottom {
                return Ok(None);
            }
            return Ok(Some(Position {
                sp: fp.wrapping_add(SAVED_BELOW_SP),
                unextended_sp: relative(fp, SENDER_SP_SLOT)?,
            }));
        }
        let frame_size = if let Some((frame_size, frames)) = self.code.call(pc, walk.around) {
            push(walk, frames);
            frame_size
        } else {
            let site = self.return_site(walk, &walk.cursor.at_return(pc, at.unextended_sp, None))?;
            match &site.blob.compiled {
                Some(compiled) if site.is_call_site || compiled.is_native => push(walk, &site.frames),
                // The VM freezes a thread that waits for a monitor in the stub that has called it.
                None if at.sp == chunk.sp => {}
                _ => return Err(Stop::Unwalkable),
            }
            site.blob.frame_size
        };
        let sp = at.unextended_sp.wrapping_add_signed(frame_size.into());
        Ok((sp.saturating_add(SAVED_BELOW_SP) < chunk.bottom).then_some(Position { sp, unextended_sp: sp }))
    }

    fn chunk(&mut self, walk: &mut Walk<'_>, chunk: &Chunk) -> Result<(), Stop> {
        let mut walk = Walk { stack: chunk.stack(), untabled: walk.untabled, frames: walk.frames, ..*walk };
        let mut at = Position { sp: chunk.sp, unextended_sp: chunk.sp };
        while let Some(caller) = self.frozen_frame(&mut walk, at, chunk)? {
            if caller.sp <= at.sp {
                return Err(Stop::Unwalkable);
            }
            at = caller;
        }
        Ok(())
    }

    /// Pushes all frames of the chunks if they end as a continuation's do, and otherwise none.
    pub(super) fn frozen(&mut self, walk: &mut Walk<'_>, chunks: &[Chunk]) -> bool {
        let start = walk.frames.len();
        let is_walked = chunks.iter().all(|chunk| self.chunk(walk, chunk).is_ok());
        let is_whole = is_walked && self.is_frame_of(walk.frames[start..].last(), OLDEST);
        if !is_whole {
            walk.frames.truncate(start);
        }
        is_whole
    }

    /// Tells whether it has pushed the thread's frames.
    pub fn unmounted(&mut self, walk: &mut Walk<'_>, stack: &FrozenStack) -> bool {
        let (Some(chunks), start) = (&stack.chunks, walk.frames.len()) else { return false };
        if chunks.is_empty() {
            return true;
        }
        // With another frame on top, the newest had been thawed while it was being read.
        let is_whole =
            self.frozen(walk, chunks) && (stack.is_preempted || self.is_frame_of(walk.frames.get(start), YIELDING));
        if !is_whole {
            walk.frames.truncate(start);
        }
        is_whole
    }
}
