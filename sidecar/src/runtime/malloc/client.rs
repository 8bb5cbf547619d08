//! One process whose allocator is hooked. All that its file holds is the target's word.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use stackweave_wire::malloc::{self, Channel, Effect, FUNCTIONS, Record};
use stackweave_wire::ring::Reader;
use zerocopy::FromBytes;

use super::asks::HookAsks;
use super::blocks::Blocks;
use super::trace::HookedCall;
use crate::core::advice::Advice;
use crate::core::arch::{CALLEE_SAVED, IP, SP};
use crate::core::model::{Arch, Extent, Registers, Sample, Snapshot, Timestamp, UserStack};
use crate::core::process::Process;
use crate::core::runtime::hotspot::agent::link::Link;
use crate::core::runtime::hotspot::agent::tids::Tids;
use crate::core::source::{Event, Loss, NativeMemoryProbe, Timed};

const MAX_WEIGHT: u64 = 1 << 48;
/// Less than this is not worth a word.
const NOTABLE_BYTES: u64 = 4 << 20;

/// Lets an exiting process go on when it is dropped.
struct ExitPermit(Arc<Channel>);

impl Drop for ExitPermit {
    fn drop(&mut self) {
        self.0.shared().may_exit.store(1, Release);
    }
}

pub struct Client {
    pub process: Process,
    name: String,
    probe: NativeMemoryProbe,
    channel: Arc<Channel>,
    ring: Reader,
    /// An agent takes its hooks out when this is closed.
    _link: Option<Link>,
    tids: Tids,
    /// Nanoseconds by which its clock is ahead of ours.
    clock_offset: i64,
    pub blocks: Blocks,
    dropped: u64,
    lost_unmaps: u64,
    /// Once it has, what is held stays as it is.
    pub has_ended: bool,
    /// Whether it has unloaded a library since this was last cleared.
    pub has_unloaded: bool,
}

impl Client {
    pub fn new(
        process: Process,
        file: &File,
        link: Option<Link>,
        probe: NativeMemoryProbe,
        asks: &HookAsks,
    ) -> io::Result<Self> {
        let (channel, ring) = Channel::map(file)?;
        let channel = Arc::new(channel);
        asks.connect(process.0, &channel);
        Ok(Self {
            process,
            name: process.name().unwrap_or_default(),
            probe,
            channel,
            ring: Reader::new(ring),
            _link: link,
            tids: Tids::new(process),
            clock_offset: if process.is_alive() { process } else { Process::current() }.clock_offset(),
            blocks: Blocks::default(),
            dropped: 0,
            lost_unmaps: 0,
            has_ended: false,
            has_unloaded: false,
        })
    }

    fn value_of(channel: &Channel, slot: u64) -> Option<u64> {
        Some(channel.shared().slot(slot)?.load(Acquire))
    }

    fn sample(&mut self, record: &Record, bytes: &[u8], out: &mut Vec<Timed>) -> Option<Sample> {
        let function = FUNCTIONS.get(record.kind as usize)?;
        let (answers, stack) = bytes.split_at_checked(record.answers_length.try_into().ok()?)?;
        let weight = record.weight.min(MAX_WEIGHT);
        let token = match (self.probe.is_live_only, function.effect) {
            (false, _) => None,
            (true, Effect::Map) => Some(self.blocks.add_mapping(record.address, record.size, weight, out)?),
            // Most blocks are gone by now, and need no stack.
            (true, _) if Self::value_of(&self.channel, record.slot) != Some(record.slot_value) => return None,
            (true, _) => Some(self.blocks.add_block(record.slot, record.slot_value, weight, out)),
        };
        let extent = match record.used_stack {
            0 => Extent::EndUnknown,
            used if used > stack.len() as u64 => Extent::PastLimit,
            _ => Extent::Whole,
        };
        let registers = Registers::of(Arch::HOST, record.registers).only(CALLEE_SAVED | 1 << SP | 1 << IP);
        let mut snapshot = Snapshot { extent, ..Snapshot::new(registers, stack.to_vec()) };
        snapshot.answers.extend(answers);
        let [start, end] = record.own_code;
        Some(Sample {
            probe: self.probe.probe,
            pid: self.process.0,
            tid: self.tids.outer(record.tid).unwrap_or(0),
            weight,
            token,
            is_allocation: true,
            user: UserStack::Copied(snapshot),
            trace: Some(Arc::new(HookedCall { function, hook_code: start..end })),
            ..Sample::default()
        })
    }

    fn take(&mut self, record: &Record, bytes: &[u8], out: &mut Vec<Timed>) {
        let time = Timestamp::from_nanos(record.time.wrapping_add_signed(self.clock_offset.wrapping_neg()));
        match record.kind {
            malloc::UNLOADED => self.has_unloaded = true,
            malloc::EXITING => {
                self.end(out);
                out.push(Event::Retain(Box::new(ExitPermit(self.channel.clone()))).now());
            }
            _ if self.has_ended && self.probe.is_live_only => {}
            malloc::UNMAPPED => self.blocks.unmap(record.address, record.size, out),
            _ => {
                if let Some(sample) = self.sample(record, bytes, out) {
                    out.push(Event::from(sample).at(time.min(Timestamp::now())));
                }
            }
        }
    }

    pub fn read(&mut self, out: &mut Vec<Timed>) {
        self.channel.shared().heartbeat.fetch_add(1, Relaxed);
        self.tids.allow_search();
        let (mut payload, mut bytes) = (Vec::new(), 0);
        while bytes < 2 * self.ring.capacity() && self.ring.pop(&mut payload) == Ok(true) {
            bytes += payload.len() + 16;
            if let Ok((record, rest)) = Record::read_from_prefix(&payload) {
                self.take(&record, rest, out);
            }
        }
        let dropped = self.ring.dropped().clamp(self.dropped, self.dropped + (1 << 20));
        if dropped > self.dropped {
            out.push(Event::Lost { loss: Loss::AgentRing, count: dropped - self.dropped }.now());
            self.dropped = dropped;
        }
    }

    /// Releases what has been freed, or may have been. Returns the bytes that have.
    pub fn sweep(&mut self, out: &mut Vec<Timed>) -> u64 {
        if self.has_ended {
            return 0;
        }
        let (shared, name) = (self.channel.shared(), &self.name);
        let bytes = self.blocks.sweep(|slot| Self::value_of(&self.channel, slot), out);
        let lost_unmaps = shared.lost_unmaps.load(SeqCst);
        if std::mem::replace(&mut self.lost_unmaps, lost_unmaps) != lost_unmaps {
            self.blocks.release_mappings(out);
            let cause = format!("a `munmap` of `{name}` met a full ring, so its mappings from before are left out");
            out.push(Event::Note(Advice::new(cause, "raise -c, or give stackweave more CPU")).now());
        }
        if shared.has_quit.load(SeqCst) != 0 {
            self.has_ended = true;
            self.blocks.release_all(out);
            let consequence =
                if self.probe.is_live_only { "frees were missed, so all is left out" } else { "the rest is missing" };
            let cause = format!("stackweave stood still for 5 s, and `{name}` took its hooks out; {consequence}");
            out.push(Event::Note(Advice::new(cause, "record again")).now());
        }
        bytes
    }

    /// The process is exiting, or is gone.
    pub fn end(&mut self, out: &mut Vec<Timed>) {
        let freed = self.sweep(out);
        if freed > NOTABLE_BYTES.max(self.blocks.bytes()) {
            let (name, megabytes) = (&self.name, freed >> 20);
            let cause =
                format!("`{name}` freed {megabytes} MB as it ended, and a leak that it had kept may be among them");
            out.push(Event::Note(Advice::new(cause, "pass -d, so that the recording ends first")).now());
        }
        self.has_ended = true;
    }

    /// What the hooks could not see.
    pub fn notes(&self) -> Vec<Advice> {
        let (shared, name, mut notes) = (self.channel.shared(), &self.name, Vec::new());
        if shared.has_builtin_allocator.load(Relaxed) != 0 {
            notes.push(Advice::new(
                format!("`{name}` has its allocator built in, so only its calls of mmap are seen"),
                "start it yourself, and as root run `stackweave record -e nativemem -p PID`",
            ));
        }
        if let count @ 1.. = shared.foreign_libraries.load(Relaxed) {
            let cause =
                format!("{count} libraries of `{name}` call another allocator or another tool, and are left out");
            notes.push(Advice::new(cause, "end any other profiler of native memory first"));
        }
        if shared.unseen_frees.load(Relaxed) > 0 {
            let cause = format!(
                "`{name}` frees some blocks in a way that is not hooked, as through a pointer from dlsym, so some that \
                 are shown may be no leak"
            );
            notes.push(Advice::new(cause, "record for longer: a leak grows, and these do not"));
        }
        if shared.has_unhooked_load.load(Relaxed) != 0 {
            let cause = format!(
                "`{name}` has asked for a library by its bare name and not called dlsym since, so that one is not hooked: \
                 its allocations are missing, and blocks that it has freed are shown though they are no leak"
            );
            notes.push(Advice::new(cause, "put that library into LD_PRELOAD"));
        }
        let longest = shared.longest_interval.load(Relaxed);
        if longest >= 16 * u64::from(self.probe.interval) {
            let cause = format!(
                "a thread of `{name}` allocated so fast that a sample stood for up to {} KB; the weights make up for that",
                longest >> 10
            );
            notes.push(Advice::new(cause, "pass -c for a fixed interval, at a greater cost"));
        }
        notes
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // One that is exiting waits for its permit.
        if Arc::strong_count(&self.channel) == 1 {
            self.channel.shared().is_over.store(1, Release);
        }
    }
}
