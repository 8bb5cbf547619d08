//! Names from files and from the kernel. A walk cannot wait while their symbols are read, so it gets stand-ins.

use std::rc::Rc;

use super::{Named, Namer, Woven};
use crate::profile::FrameId;
use crate::record::causes::Unnamed;
use crate::sample::Sample;
use crate::symbol::{Frame, Kernel, Kind, Module};

/// Threads begin in these, which do not all say so in their unwind tables.
const ROOTS: [&str; 10] = [
    "_start",
    "_dl_start_user",
    "clone",
    "__clone",
    "clone3",
    "__clone3",
    "runtime.goexit.abi0",
    "runtime.mstart.abi0",
    "runtime.rt0_go.abi0",
    "runtime.goexit",
];

/// Marks a stand-in for the frames of an address whose file is still being read. The rest is its index.
const DEFERRED: FrameId = 1 << 31;

/// An address of the kernel's, or one that a file was linked for.
#[derive(Clone)]
pub enum Place {
    Kernel(u64),
    At(Rc<Module>, u64),
    /// The instruction that has run before the one at this address.
    Before(Rc<Module>, u64),
}

impl Namer {
    pub(super) fn kernel_part(&mut self, sample: &Sample, woven: &mut Woven) {
        for (index, address) in sample.kernel.iter().enumerate() {
            let inside = address.wrapping_sub((index > 0).into());
            if !self.kernel_frames.contains_key(&inside) {
                let named = self.name_or_defer(Place::Kernel(inside));
                self.kernel_frames.insert(inside, named);
            }
            woven.push(&self.kernel_frames[&inside]);
        }
        for name in &sample.kernel_names {
            let frame = Kernel::named(name);
            woven.frames.push(self.profile.frame(frame));
        }
    }

    pub fn renew_kernel_names(&mut self) {
        self.kernel.renew();
    }

    fn is_ready(&self, place: &Place) -> bool {
        match place {
            Place::Kernel(_) => self.kernel.is_ready(),
            Place::At(module, _) | Place::Before(module, _) => module.is_ready(),
        }
    }

    pub(super) fn name_or_defer(&mut self, place: Place) -> Named {
        if self.is_ready(&place) {
            return self.name_place(&place);
        }
        self.deferred.push((place, None));
        Named::One(DEFERRED | (self.deferred.len() - 1) as FrameId)
    }

    /// Whether [`Self::complete`] would be quick.
    pub fn can_complete(&self, frames: &[FrameId]) -> bool {
        frames
            .iter()
            .filter(|frame| **frame >= DEFERRED)
            .all(|frame| self.is_ready(&self.deferred[(frame - DEFERRED) as usize].0))
    }

    /// Puts frames in the place of their stand-ins, and drops the mark of a gap below a thread's first function.
    pub fn complete(&mut self, woven: &mut Woven) {
        if woven.frames.iter().any(|frame| *frame >= DEFERRED) {
            let room = Vec::with_capacity(woven.frames.capacity());
            for frame in std::mem::replace(&mut woven.frames, room).into_iter().rev() {
                let Some(index) = frame.checked_sub(DEFERRED).map(|index| index as usize) else {
                    woven.frames.push(frame);
                    continue;
                };
                let (place, known) = self.deferred[index].clone();
                let named = known.unwrap_or_else(|| self.name_place(&place));
                woven.push(self.deferred[index].1.insert(named));
            }
            woven.frames.reverse();
        }
        let name =
            |index: usize| woven.frames.get(index).map_or("", |frame| &self.profile.frames[*frame as usize].name);
        if woven.stop.is_some() && name(0) == Frame::TRUNCATED && ROOTS.contains(&name(1)) {
            let mark = woven.frames.remove(0);
            woven.stop = woven.stop.filter(|_| woven.frames.contains(&mark));
        }
    }

    fn name_place(&mut self, place: &Place) -> Named {
        let (module, address) = match place {
            Place::Kernel(address) => {
                let frame = self.kernel.frame(*address);
                return self.named(frame, Kind::Kernel, Unnamed::Kernel);
            }
            Place::At(module, address) => (module, *address),
            Place::Before(module, address) => (module, module.instruction_before(*address).unwrap_or(*address)),
        };
        let frames: Vec<FrameId> = module.frames(address).into_iter().map(|frame| self.intern(frame)).collect();
        match frames[..] {
            [] => {
                let name = module.library.name().trim_matches(['[', ']']);
                let mark =
                    Frame { library: Some(module.library.clone()), ..Frame::new(format!("[{name}]"), Kind::Native) };
                self.unnamed(mark, Unnamed::NoSymbol(name.into()))
            }
            [only] => Named::One(only),
            _ => Named::Several(frames.into()),
        }
    }
}
