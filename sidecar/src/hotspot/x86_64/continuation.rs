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

use super::super::code::Site;
use super::{MAX_FRAME, Walker};
use crate::unwind::{Cursor, RawFrame, Stop, Walk};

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
    pub(super) fn leave_continuation(&mut self, walk: &mut Walk<'_>, site: &Site, sp: u64) -> Result<Cursor, Stop> {
        match site.blob.compiled {
            Some(_) => walk.frames.extend(site.frames.iter().copied().map(RawFrame::Runtime)),
            None => walk.frames.push(RawFrame::Gap(Stop::Frozen)),
        }
        for size in (MIN_ENTRY..MAX_FRAME).step_by(ALIGNMENT) {
            let top = sp.wrapping_add(size) & !(ALIGNMENT as u64 - 1);
            let caller = Cursor::caller(walk.stack.slot(top, -1)?, top, walk.stack.slot(top, -2).ok());
            if self.is_carrier(walk, &caller) {
                self.has_met_virtual_thread = true;
                return Ok(caller);
            }
        }
        Err(Stop::Unwalkable)
    }

    fn is_carrier(&mut self, walk: &Walk<'_>, caller: &Cursor) -> bool {
        let frame = if self.code.places.interpreter.contains(&caller.pc()) {
            let fp = caller.fp().filter(|fp| fp.wrapping_sub(caller.sp()) < MAX_FRAME);
            fp.and_then(|fp| self.interpreted_frame(walk, fp, None).ok())
        } else if self.code.contains(caller.pc()) {
            self.return_site(walk, caller)
                .ok()
                .filter(|site| site.is_call_site)
                .and_then(|site| site.frames.first().copied())
        } else {
            None
        };
        self.code.methods.is_named(frame.as_ref(), CARRIER)
    }
}
