//! The call sites of compiled methods, which are most of all frames. They are packed, because the cost of a walk is
//! that of its cache misses.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::blob::Blob;
use super::expiry::Expiry;
use super::layout::Blobs;
use crate::core::model::{Address, RuntimeFrame, Timestamp};
use crate::core::unwind::Surroundings;

const MAX_CALLS: usize = 1 << 17;
const MAX_FRAMES: usize = 1 << 19;

#[derive(Clone, Copy)]
struct Call {
    blob: u32,
    frame_size: i32,
    first_frame: u32,
    frames: u32,
}

#[derive(Default)]
pub struct Calls {
    by_return_address: FxHashMap<Address, Call>,
    frames: Vec<RuntimeFrame>,
    /// Each with a copy of the time of its last check.
    blobs: Vec<(Option<Timestamp>, Rc<Blob>)>,
    /// Into `blobs`, by their starts.
    index: FxHashMap<Address, u32>,
}

impl Calls {
    /// The size of the frame that returns to `pc`, and its methods.
    #[inline]
    pub fn get(
        &mut self,
        pc: Address,
        expiry: Expiry,
        layout: &Blobs,
        around: &Surroundings<'_>,
    ) -> Option<(i32, &[RuntimeFrame])> {
        let call = self.by_return_address.get(&pc)?;
        let (checked_at, blob) = &mut self.blobs[call.blob as usize];
        if !checked_at.is_some_and(|checked_at| expiry.holds(checked_at, around.time)) {
            *checked_at = Some(blob.check(expiry, layout, around)?);
        }
        Some((call.frame_size, &self.frames[call.first_frame as usize..][..call.frames as usize]))
    }

    pub fn add(&mut self, pc: Address, blob: &Rc<Blob>, frames: &[RuntimeFrame]) {
        if self.by_return_address.len() >= MAX_CALLS || self.frames.len() >= MAX_FRAMES {
            *self = Self::default();
        }
        let known = self.index.get(&blob.start).filter(|index| Rc::ptr_eq(&self.blobs[**index as usize].1, blob));
        let index = known.copied().unwrap_or_else(|| {
            self.blobs.push((None, blob.clone()));
            self.index.insert(blob.start, self.blobs.len() as u32 - 1);
            self.blobs.len() as u32 - 1
        });
        let (first_frame, count) = (self.frames.len() as u32, frames.len() as u32);
        self.by_return_address
            .insert(pc, Call { blob: index, frame_size: blob.frame_size, first_frame, frames: count });
        self.frames.extend_from_slice(frames);
    }

    /// Has a blob checked before its next use.
    pub fn doubt(&mut self, blob: &Blob) {
        if let Some(index) = self.index.remove(&blob.start) {
            self.blobs[index as usize].0 = None;
        }
    }
}
