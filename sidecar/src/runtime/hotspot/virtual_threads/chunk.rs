//! The chunks of a continuation (instanceStackChunkKlass.hpp).
//!
//! ```text
//! | arguments of the oldest frame | size
//! | frames                        | bottom
//! | the newest frame's pc and fp  | sp
//! | room                          |
//! | fields                        |
//! ```

use super::layout::{Bottom, VirtualLayout};
use crate::core::model::{Address, Stack};
use crate::core::runtime::hotspot::frame::SAVED_BELOW_SP;
use crate::core::runtime::hotspot::heap::{Reference, View};

const MAX_CHUNKS: usize = 256;
const MAX_BYTES: u64 = 1 << 20;

#[derive(PartialEq, Eq)]
pub struct Chunk {
    pub sp: Address,
    pub bottom: Address,
    /// From what is saved below `sp` to the end.
    pub bytes: Vec<u8>,
}

impl Chunk {
    pub fn stack(&self) -> Stack<'_> {
        Stack { base: self.sp.wrapping_sub(SAVED_BELOW_SP), bytes: &self.bytes }
    }

    /// Those that hold frames, newest first. `None` unless each is known to be this continuation's.
    pub fn all_of(continuation: Address, layout: &VirtualLayout, view: View<'_>) -> Option<Vec<Self>> {
        let (fields, mut chunks, mut room) = (&layout.chunk, Vec::new(), MAX_BYTES);
        let mut next = view.reference(continuation, layout.continuation.tail)?;
        for _ in 0..MAX_CHUNKS {
            let Reference { address: chunk, is_sure } = next;
            if chunk == 0 {
                return Some(chunks);
            }
            let points_back = || {
                let owner = view.follow(chunk, fields.continuation);
                owner.is_some_and(|owner| layout.objects.aliases(owner).contains(&continuation))
            };
            if view.class(chunk)? != fields.class || !is_sure && !points_back() {
                return None;
            }
            let offset = |field| Some(8 * u64::try_from(view.memory.int(chunk, field)?).ok()?);
            let (sp, end) = (offset(fields.sp)?, offset(fields.size)?);
            let bottom = match fields.bottom {
                Bottom::At(field) => offset(field)?,
                Bottom::BelowArguments(field) => end.checked_sub(offset(field)?)?,
            };
            if sp < bottom {
                let length = end.checked_sub(sp)? + SAVED_BELOW_SP;
                room = room.checked_sub(length)?;
                let [sp, bottom] = [sp, bottom].map(|offset| chunk.wrapping_add(fields.frames + offset));
                let bytes = view.memory.bytes(sp.wrapping_sub(SAVED_BELOW_SP), length as usize)?;
                chunks.push(Self { sp, bottom, bytes });
            }
            next = view.reference(chunk, fields.parent)?;
        }
        None
    }
}
