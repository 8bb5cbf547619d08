//! From a virtual thread's frames to its carrier's.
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

use super::{MAX_FRAME, Walker, frame_pointer, push};
use crate::core::arch::Cursor;
use crate::core::model::{Address, RawFrame, Stop};
use crate::core::runtime::hotspot::code::Site;
use crate::core::runtime::hotspot::x86_64 as frame;
use crate::core::unwind::Walk;

const ENTRY: &str = "jdk.internal.vm.Continuation.enterSpecial";
const CARRIER: &str = "jdk.internal.vm.Continuation.run";
/// No JDK's frame of `enterSpecial` is smaller.
const MIN_ENTRY: u64 = 64;
const ALIGNMENT: usize = 16;

impl Walker {
    /// Whether the code at `site` runs in the frame of `enterSpecial`, as the stubs that thaw do.
    pub(super) fn is_continuation_entry(&self, site: &Site) -> bool {
        match &site.blob.compiled {
            Some(compiled) => compiled.is_native && self.code.methods.is_named(site.frames.first(), ENTRY),
            None => site.blob.name.contains("ontinuation"),
        }
    }

    /// Passes the frame of `enterSpecial`, which begins at `sp`, or above the room that the VM has made for thawing.
    pub(super) fn leave_continuation(&mut self, walk: &mut Walk<'_>, site: &Site, sp: Address) -> Result<Cursor, Stop> {
        match site.blob.compiled {
            Some(_) => push(walk, &site.frames),
            None => walk.frames.push(RawFrame::Gap(Stop::Frozen)),
        }
        for size in (MIN_ENTRY..MAX_FRAME).step_by(ALIGNMENT) {
            let top = sp.wrapping_add(size) & !(ALIGNMENT as u64 - 1);
            let caller = frame::caller_at(&walk.stack, top)?;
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
