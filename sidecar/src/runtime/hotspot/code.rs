//! The code cache: which blob holds an address, and which methods are active there.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use stackweave_limits::Cache;

use super::blob::Blob;
use super::calls::Calls;
use super::expiry::{Expiry, Unloading};
use super::layout::{Blobs, Layout};
use super::methods::{Methods, Naming};
use super::places::Places;
use super::symbols::Symbols;
use crate::core::arch::Caller;
use crate::core::model::{FrameAddress, RuntimeFrame, Timestamp};
use crate::core::unwind::Surroundings;

const MAX_SITES: usize = 1 << 15;
const MAX_BLOBS: usize = 1 << 14;
const MAX_FUNCTIONS: usize = 1 << 16;
const MAX_STUBS: usize = 4096;
/// After code or a method has been replaced between a sample and its walk, samples are wanted at once for this long.
const HURRY: Duration = Duration::from_secs(10);

/// What is known of one address.
pub struct Site {
    pub blob: Rc<Blob>,
    pub is_call_site: bool,
    /// Innermost first.
    pub frames: Rc<[RuntimeFrame]>,
    /// The ways to its caller, for a frame that may not have its usual shape.
    pub callers: OnceCell<Vec<Caller>>,
}

pub struct CodeCache {
    pub places: Places,
    pub methods: Methods,
    layout: Blobs,
    blobs: BTreeMap<u64, Rc<Blob>>,
    /// How many have been read since all were forgotten. The sites keep those that are gone.
    blobs_read: usize,
    unloading: Option<Unloading>,
    expiry: Expiry,
    /// That of the memory by which the expiry was set.
    memory_time: Timestamp,
    calls: Calls,
    sites: Cache<FrameAddress, Rc<Site>, MAX_SITES>,
    /// The head of the VM's list of stubs, if it has a symbol, and the layout of an element.
    stub_list: Option<(u64, [u64; 3])>,
    stubs: Vec<(Range<u64>, u64)>,
    /// The first element when `stubs` were read. The VM adds to the front, well into its start.
    newest_stub: Option<u64>,
    stubs_valid_until: Timestamp,
}

impl CodeCache {
    pub fn new(
        places: Places,
        layout: &Layout,
        symbols: Symbols,
        unloading: Option<Unloading>,
        naming: Naming,
    ) -> Self {
        Self {
            places,
            methods: Methods::new(layout.metadata.clone(), naming),
            layout: layout.blobs.clone(),
            blobs: BTreeMap::new(),
            blobs_read: 0,
            unloading,
            expiry: Expiry::OF_CODE,
            memory_time: Timestamp::BOOT,
            calls: Calls::default(),
            sites: Cache::default(),
            stub_list: symbols.stub_list.map(|head| (head, layout.stub_description)),
            stubs: Vec::new(),
            newest_stub: None,
            stubs_valid_until: Timestamp::BOOT,
        }
    }

    /// Call it before each walk.
    pub fn begin(&mut self, around: &Surroundings<'_>) {
        if let Some(unloading) = &mut self.unloading
            && around.memory_time > self.memory_time
        {
            self.memory_time = around.memory_time;
            (self.expiry, self.methods.expiry) = unloading.observe(around.memory, around.memory_time);
        }
    }

    /// Whether code has lately been replaced between a sample and its walk.
    pub fn is_churning(&self) -> bool {
        self.methods.last_doubt.is_some_and(|time| self.memory_time < time + HURRY)
    }

    fn is_valid(&self, blob: &Blob, around: &Surroundings<'_>) -> bool {
        blob.check(self.expiry, &self.layout, around).is_some()
    }

    pub fn contains(&self, address: u64) -> bool {
        self.places.all.contains(&address)
    }

    pub fn evict(&mut self) {
        if self.methods.count() > MAX_FUNCTIONS {
            self.forget_blobs();
            self.methods.clear();
        }
    }

    fn forget_blobs(&mut self) {
        self.blobs.clear();
        self.blobs_read = 0;
        self.calls = Calls::default();
        self.sites.clear();
    }

    fn blob(&mut self, pc: u64, around: &Surroundings<'_>) -> Option<Rc<Blob>> {
        let known = self.blobs.range(..=pc).next_back().map(|(_, blob)| blob).filter(|blob| blob.code.contains(&pc));
        if let Some(blob) = known.filter(|blob| self.is_valid(blob, around)) {
            return Some(blob.clone());
        }
        if known.is_some() && self.expiry.leaves_doubt(around.time, around.memory) {
            self.methods.last_doubt = Some(around.time);
            return None;
        }
        let mut blob = Blob::read(self.places.block(pc, around.memory)?, pc, &self.layout, around)?;
        // This asks anew, since the VM may have freed code during the read.
        blob.may_be_newer_than_batch =
            blob.compiled.is_some() && self.is_churning() && self.expiry.leaves_doubt(around.time, around.memory);
        let blob = Rc::new(blob);
        self.blobs_read += 1;
        if self.blobs_read > MAX_BLOBS {
            self.forget_blobs();
        }
        while let Some((&start, _)) =
            self.blobs.range(..blob.code.end).next_back().filter(|(_, old)| old.code.end > blob.start)
        {
            let Some(old) = self.blobs.remove(&start) else { break };
            old.mark_gone();
            self.calls.doubt(&old);
        }
        self.blobs.insert(blob.start, blob.clone());
        Some(blob)
    }

    /// The quick way for a return address that [`Self::site`] has found to be a call site in a compiled Java method.
    #[inline]
    pub fn call(&mut self, pc: u64, around: &Surroundings<'_>) -> Option<(i32, &[RuntimeFrame])> {
        self.calls.get(pc, self.expiry, &self.layout, around)
    }

    pub fn site(&mut self, address: FrameAddress, around: &Surroundings<'_>) -> Option<Rc<Site>> {
        if let Some(site) = self.sites.get(&address).filter(|site| self.is_valid(&site.blob, around)) {
            return site.blob.can_name(address, around.time).then(|| site.clone());
        }
        let (FrameAddress::Interrupted(pc) | FrameAddress::Return(pc)) = address;
        let blob = self.blob(pc, around).filter(|blob| blob.can_name(address, around.time))?;
        let frames = match &blob.compiled {
            Some(_) => self.frames(&blob, address, around)?,
            None => [self.name_stub(pc, &blob, around)].into(),
        };
        let is_call_site = address == FrameAddress::Return(pc) && blob.is_call_site(pc);
        let site = Rc::new(Site { blob, is_call_site, frames, callers: OnceCell::new() });
        match &site.blob.compiled {
            Some(compiled) if is_call_site && !compiled.deopt_handlers.contains(&pc) => {
                if self.call(pc, around).is_none() {
                    self.calls.add(pc, &site.blob, &site.frames);
                }
            }
            _ => self.sites.insert(address, site.clone()),
        }
        Some(site)
    }

    /// The methods that are active at an address of a compiled method, innermost first.
    pub fn frames(
        &mut self,
        blob: &Blob,
        address: FrameAddress,
        around: &Surroundings<'_>,
    ) -> Option<Rc<[RuntimeFrame]>> {
        let scope = blob.scope_of(address)?;
        if let Some(frames) = blob.known_frames(scope) {
            return Some(frames);
        }
        let frames = blob.read_frames(scope, &mut self.methods, around)?;
        // Its scopes are read later than it was checked. In another compilation of the same method they look sound.
        if self.is_churning() && !blob.is_in_place(&self.layout, around.memory) {
            blob.mark_gone();
            self.calls.doubt(blob);
            return None;
        }
        Some(frames)
    }

    fn name_stub(&mut self, pc: u64, blob: &Blob, around: &Surroundings<'_>) -> RuntimeFrame {
        let memory = around.memory;
        let find = |stubs: &[(Range<u64>, u64)]| stubs.iter().find(|(range, _)| range.contains(&pc)).map(|stub| stub.1);
        if let Some((head, [name, start, end])) = self.stub_list
            && find(&self.stubs).is_none()
            && let Some(newest) = memory.u64(head)
            && (around.time >= self.stubs_valid_until || self.newest_stub != Some(newest))
        {
            let stub = |at| Some((memory.word(at, start)?..memory.word(at, end)?, memory.word(at, name)?));
            self.stubs =
                std::iter::successors(Some(newest), |at| memory.u64(*at)).take(MAX_STUBS).map_while(stub).collect();
            self.stubs
                .retain(|(range, _)| self.places.all.contains(&range.start) && self.places.all.contains(&range.end));
            self.newest_stub = Some(newest);
            self.stubs_valid_until = around.time + Duration::from_secs(1);
        }
        self.methods.stub(find(&self.stubs).and_then(|name| memory.c_string(name)).as_ref().unwrap_or(&blob.name))
    }

    pub fn stub_frame(&mut self, pc: u64, around: &Surroundings<'_>) -> Option<RuntimeFrame> {
        self.blob(pc, around).filter(|blob| blob.compiled.is_none() && !self.places.interpreter.contains(&pc))?;
        self.site(FrameAddress::Interrupted(pc), around)?.frames.first().copied()
    }
}
