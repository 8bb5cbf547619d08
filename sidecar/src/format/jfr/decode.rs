//! The first half of reading, on a thread of its own: from a file's bytes to its constants, samples and facts.

use std::io::{Read, Seek};
use std::sync::mpsc::SyncSender;

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::bytes::{Bytes, Text};
use super::chunk::{Chunk, event_head};
use super::constants::Constants;
use super::events::{Layout, Role, Sampled, role};
use super::metadata::{Metadata, Record, Type};

const BATCH: usize = 4096;

/// All that the samples of one row have in common, by the chunk's keys.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Identity {
    pub sampled: Sampled,
    pub measure: u64,
    pub thread: u64,
    pub stack: u64,
    pub class: u64,
}

pub struct Sample {
    pub identity: Identity,
    pub ticks: u64,
    pub duration: u64,
    pub weight: u64,
}

/// Times are in ticks.
pub enum Fact {
    Setting { name: Text, value: Text },
    Pause { start: u64, duration: u64, name: Text },
    Process { pid: u64 },
    Measure { id: u64, weight: u64, period: u64, name: Text, unit: Text },
    Thread { key: u64, pid: u64, process: Text },
}

pub enum Decoded {
    /// What follows is this chunk's.
    Chunk {
        chunk: Chunk,
        constants: Box<Constants>,
        is_whole: bool,
    },
    Samples(Vec<Sample>),
    Fact(Fact),
}

#[derive(Default)]
pub struct Damage {
    pub chunks: u64,
    pub damaged_chunks: u64,
    pub unread_bytes: u64,
}

fn fact(role: &Role, kind: &Type, record: &Record) -> Option<Fact> {
    let (number, text) = (|name| record.number(kind.field(name)), |name| record.text(kind.field(name)));
    Some(match role {
        Role::Setting => Fact::Setting { name: text("name"), value: text("value") },
        Role::Pause => Fact::Pause { start: number("startTime"), duration: number("duration"), name: text("name") },
        Role::Process => Fact::Process { pid: number("pid") },
        Role::Measure => Fact::Measure {
            id: number("id"),
            weight: number("weight"),
            period: number("period"),
            name: text("name"),
            unit: text("unit"),
        },
        Role::Thread => Fact::Thread { key: number("eventThread"), pid: number("pid"), process: text("process") },
        Role::Sample(_) => return None,
    })
}

#[inline(always)]
fn sample(type_id: u64, layout: &Layout, record: &Record, cpu_state: Option<u64>) -> Sample {
    let is_wall =
        layout.sampled == Sampled::Execution && cpu_state.is_some_and(|state| record.number(layout.state) != state);
    let identity = Identity {
        sampled: if is_wall { Sampled::Wall } else { layout.sampled },
        measure: if layout.measure.is_some() { record.number(layout.measure) } else { type_id },
        thread: record.number(layout.thread),
        stack: record.number(layout.stack),
        class: record.number(layout.class),
    };
    let mut weights = layout.weights.iter().map(|field| record.number(Some(*field)));
    let weight = weights.find(|weight| *weight as i64 > 0).unwrap_or(layout.weights.is_empty().into());
    Sample { identity, ticks: record.number(layout.time), duration: record.number(layout.duration), weight }
}

/// Tells whether all of the chunk could be read.
fn decode_chunk(chunk: Chunk, bytes: &mut Bytes<impl Read + Seek>, out: &SyncSender<Decoded>) -> Result<bool> {
    let send = |decoded| out.send(decoded).map_err(|_| anyhow::anyhow!("nothing more is wanted"));
    let Some(metadata) = chunk.metadata.clone().and_then(|place| Metadata::read(bytes, place)) else {
        return Ok(false);
    };
    let (constants, has_all_constants) = Constants::read(bytes, &metadata, &chunk.checkpoints);
    let (events, is_whole, cpu_state) =
        (chunk.events.clone(), chunk.is_whole && has_all_constants, constants.state_of_cpu_samples());
    send(Decoded::Chunk { chunk, constants: constants.into(), is_whole })?;
    let roles: FxHashMap<u64, (&Type, Role)> =
        metadata.types.iter().filter_map(|(id, kind)| Some((*id, (kind, role(kind)?)))).collect();
    let (mut record, mut samples, mut position) = (Record::default(), Vec::new(), events.start);
    bytes.seek(position);
    while position < events.end
        && let Some((type_id, end)) = event_head(bytes)
    {
        if let Some((kind, role)) = roles.get(&type_id) {
            if metadata.record(bytes, kind, &mut record).is_none() || bytes.position() > end {
                break;
            }
            match role {
                Role::Sample(layout) => samples.push(sample(type_id, layout, &record, cpu_state)),
                role => fact(role, kind, &record).map(Decoded::Fact).map_or(Ok(()), send)?,
            }
            if samples.len() == BATCH {
                send(Decoded::Samples(std::mem::replace(&mut samples, Vec::with_capacity(BATCH))))?;
            }
        }
        position = end;
        bytes.seek(end);
    }
    send(Decoded::Samples(samples))?;
    Ok(is_whole && position == events.end)
}

/// A fact may overtake the samples before it, but never falls behind those after it.
pub fn decode(source: impl Read + Seek, out: SyncSender<Decoded>) -> Result<Damage> {
    let mut bytes = Bytes::new(source)?;
    let (mut next, mut damage) = (Some(0), Damage { unread_bytes: bytes.length, ..Damage::default() });
    while let Some(position) = next
        && let Some(chunk) = Chunk::at(position, &mut bytes)?
    {
        next = chunk.next;
        damage.unread_bytes -= chunk.events.end - position;
        damage.chunks += 1;
        damage.damaged_chunks += u64::from(!decode_chunk(chunk, &mut bytes, &out)?);
    }
    bytes.error.map_or(Ok(damage), |error| Err(error.into()))
}
