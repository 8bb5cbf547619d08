//! From a virtual thread's thawed frames, through its frozen ones, to its carrier's.
//!
//! ```text
//! | return into Continuation.run |
//! | its fp                       |
//! | ContinuationEntry            |  the frame of `enterSpecial`
//! | padding, arguments           |  of the oldest thawed frame, if older ones are still frozen
//! | return address               |  into `enterSpecial`, or to the barrier that thaws more
//! | stale fp                     |
//! ```
//!
//! The VM's fast thaw copies frames as they are, so the saved fp points into the carrier on which they were frozen.

use std::ops::Range;

use super::{MAX_FRAME, Walker, frame_pointer};
use crate::core::arch::Cursor;
use crate::core::model::{Address, Kind, RawFrame, Stop};
use crate::core::runtime::hotspot::code::Site;
use crate::core::runtime::hotspot::heap::{Age, View};
use crate::core::runtime::hotspot::virtual_threads::{Chunk, PINNED};
use crate::core::unwind::Walk;

const ENTRY: &str = "jdk.internal.vm.Continuation.enterSpecial";
const ENTRY_DESCRIPTOR: &str = "(Ljdk/internal/vm/Continuation;ZZ)V";
const FREEZING: &str = "jdk.internal.vm.Continuation.doYield";
const CARRIER: &str = "jdk.internal.vm.Continuation.run";
/// No JDK's frame of `enterSpecial` is smaller.
const MIN_ENTRY: u64 = 64;
const ALIGNMENT: usize = 16;

/// How the walk has come to the frame of `enterSpecial`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Entry {
    /// From the thread's oldest frame.
    Returned,
    /// From the oldest that is thawed.
    Barrier,
    /// From the stub that thaws, so the chunks are being changed.
    Thawing,
}

impl Walker {
    /// Whether the code at `site` runs in the frame of `enterSpecial`, as the stubs that thaw do.
    pub(super) fn is_continuation_entry(&self, site: &Site) -> bool {
        match &site.blob.compiled {
            Some(compiled) => compiled.is_native && self.code.methods.is_named(site.frames.first(), ENTRY),
            None => site.blob.name.contains("ontinuation"),
        }
    }

    /// Passes the frame of `enterSpecial`, which begins at `sp`, or above the room that the VM has made for thawing.
    pub(super) fn leave_continuation(
        &mut self,
        walk: &mut Walk<'_>,
        entry: Entry,
        sp: Address,
    ) -> Result<Cursor, Stop> {
        let carrier = self.carrier(walk, sp);
        let is_whole = match (entry, &carrier) {
            (Entry::Returned, _) => true,
            (Entry::Barrier, Ok(carrier)) => self.still_frozen(walk, sp..carrier.sp()),
            (Entry::Barrier, Err(_)) | (Entry::Thawing, _) => false,
        };
        if !is_whole {
            walk.frames.push(RawFrame::Gap(Stop::Frozen));
        }
        // Only the kernel can take the CPU from Java code, which perf's samples of switches do not tell.
        if walk.around.is_blocked && !walk.cursor.interrupted {
            walk.frames.push(RawFrame::Runtime(self.code.methods.made_up(PINNED, "", Kind::Marker)));
        }
        if is_whole {
            walk.frames.push(RawFrame::Runtime(self.code.methods.made_up(ENTRY, ENTRY_DESCRIPTOR, Kind::Java)));
        }
        carrier
    }

    /// The chunks that were copied with the sample count only if they are those of the continuation which this frame
    /// of `enterSpecial` points to.
    fn copied_chunks(&self, walk: &Walk<'_>, entry_frame: Range<Address>) -> Option<Vec<Chunk>> {
        let layout = self.virtual_layout.as_ref()?;
        let view = View { objects: &layout.objects, memory: walk.around.answers, age: Age::Copied };
        let words = entry_frame.step_by(8).filter_map(|address| walk.stack.word(address).ok());
        let is_mounted = |object: &Address| {
            let fields = &layout.continuation;
            view.memory.bytes(*object, fields.size as usize).is_some()
                && view.is_set(*object, fields.is_mounted) == Some(true)
        };
        let mut candidates = words.flat_map(|word| layout.objects.aliases(word)).filter(is_mounted);
        candidates.find_map(|continuation| Chunk::all_of(continuation, layout, view))
    }

    /// While the VM freezes frames, they are both on the stack and at the top of the chunks.
    fn is_freezing(&self, thawed: &[RawFrame], frozen: &[RawFrame]) -> bool {
        let method = |frame: &RawFrame| match frame {
            RawFrame::Runtime(own) if self.code.methods.is_java(own) && !self.is_frame_of(Some(frame), FREEZING) => {
                Some(own.function)
            }
            _ => None,
        };
        let mut frozen = frozen.iter().filter_map(method);
        thawed.iter().filter_map(method).all(|function| frozen.next() == Some(function))
    }

    /// Pushes the frames that are still frozen, and tells whether it could.
    fn still_frozen(&mut self, walk: &mut Walk<'_>, entry_frame: Range<Address>) -> bool {
        let (Some(chunks), start) = (self.copied_chunks(walk, entry_frame), walk.frames.len()) else { return false };
        let is_whole = self.frozen(walk, &chunks)
            && !self.is_freezing(&walk.frames[self.step_start..start], &walk.frames[start..]);
        if !is_whole {
            walk.frames.truncate(start);
        }
        is_whole
    }

    fn carrier(&mut self, walk: &Walk<'_>, sp: Address) -> Result<Cursor, Stop> {
        for size in (MIN_ENTRY..MAX_FRAME).step_by(ALIGNMENT) {
            let top = sp.wrapping_add(size) & !(ALIGNMENT as u64 - 1);
            let caller = self.layout.frame.caller_at(&walk.stack, top)?;
            if self.is_carrier(walk, &caller) {
                self.has_met_virtual_thread = true;
                return Ok(caller);
            }
        }
        Err(Stop::Unwalkable)
    }

    fn is_carrier(&mut self, walk: &Walk<'_>, caller: &Cursor) -> bool {
        let method = if self.code.places.interpreter.contains(&caller.pc()) {
            frame_pointer(caller).and_then(|fp| self.interpreted_frame(walk, fp, None).ok())
        } else if self.code.contains(caller.pc()) {
            self.return_site(walk, caller)
                .ok()
                .filter(|site| site.is_call_site)
                .and_then(|site| site.frames.first().copied())
        } else {
            None
        };
        self.code.methods.is_named(method.as_ref(), CARRIER)
    }
}
