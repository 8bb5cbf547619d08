//! From the records of capture.bpf.c to samples. It does no I/O.

use rustc_hash::FxHashMap;
use zerocopy::FromBytes;

use crate::core::arch::{self, SP};
use crate::core::model::{Address, Arch, Extent, KernelStack, Sample, Snapshot, State, Timestamp, UserStack};

/// Stands for the bytes of a page that could not be read. A word of it is no address, so a walk that needs one ends.
const HOLE: u8 = 0xa5;

const SAMPLE: u16 = 0;
const KERNEL_CHAIN: u16 = 1;
const USER_CHAIN: u16 = 2;
const STACK: u16 = 3;
const ASKED: u16 = 4;

#[derive(FromBytes)]
#[cfg_attr(test, derive(zerocopy::IntoBytes, zerocopy::Immutable))]
#[repr(C)]
struct Header {
    kind: u16,
    length: u16,
    lane: u32,
    address: Address,
}

#[derive(FromBytes)]
#[cfg_attr(test, derive(zerocopy::IntoBytes, zerocopy::Immutable))]
#[repr(C)]
struct SampleRecord {
    time: u64,
    event_id: u64,
    period: u64,
    pid: i32,
    tid: i32,
    source: u16,
    pieces: u16,
    extent: u8,
    state: u8,
    is_novel: u8,
    unused: u8,
    registers: [u64; arch::SAVED_WORDS],
}

/// A sample with all of its pieces.
pub struct Captured {
    pub source: u16,
    /// perf's id of the event that was opened, also for one that has inherited it.
    pub event_id: u64,
    pub period: u64,
    pub time: Timestamp,
    /// What the thread is about to wait in, if it is leaving the CPU.
    pub state: State,
    /// Whether its process has not been sampled at that place before.
    pub is_novel: bool,
    pub sample: Sample,
}

struct Partial {
    captured: Captured,
    missing_pieces: u16,
}

fn user_stack(record: &SampleRecord) -> UserStack {
    let extent = match record.extent {
        1 => Extent::Whole,
        2 => Extent::PastLimit,
        3 => Extent::Unreadable,
        4 => Extent::RingFull,
        5 => Extent::EndUnknown,
        _ => return UserStack::None,
    };
    let registers = Arch::HOST.saved_registers(&record.registers);
    UserStack::Copied(Snapshot { registers, extent, ..Snapshot::default() })
}

fn addresses(bytes: &[u8]) -> Vec<Address> {
    bytes.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect()
}

impl Partial {
    fn new(record: &SampleRecord) -> Self {
        let sample =
            Sample { pid: record.pid, tid: record.tid, weight: 1, user: user_stack(record), ..Sample::default() };
        let captured = Captured {
            source: record.source,
            event_id: record.event_id,
            period: record.period,
            time: Timestamp::from_nanos(record.time),
            state: match record.state {
                0 => State::Preempted,
                2 => State::Uninterruptible,
                _ => State::Interruptible,
            },
            is_novel: record.is_novel != 0,
            sample,
        };
        Self { captured, missing_pieces: record.pieces }
    }

    fn add(&mut self, header: &Header, bytes: &[u8]) {
        self.missing_pieces -= 1;
        let sample = &mut self.captured.sample;
        match (header.kind, &mut sample.user) {
            (KERNEL_CHAIN, _) => {
                sample.kernel = KernelStack::Addresses(addresses(bytes));
                sample.kernel_link = Some(header.address).filter(|link| *link != 0);
            }
            (USER_CHAIN, UserStack::Copied(snapshot)) => snapshot.chain = addresses(bytes),
            (STACK, UserStack::Copied(snapshot)) => {
                let offset = header.address - snapshot.registers.get(SP).unwrap_or(header.address);
                snapshot.stack.resize(offset as usize, HOLE);
                snapshot.stack.extend_from_slice(bytes);
            }
            (ASKED, UserStack::Copied(snapshot)) => snapshot.answers.push(header.address, bytes),
            _ => {}
        }
    }
}

/// One sample at a time is taken in each lane, so a lane's pieces are those of its latest sample.
#[derive(Default)]
pub struct Assembler {
    by_lane: FxHashMap<u32, Partial>,
}

impl Assembler {
    /// Returns the sample that this record completes, if any.
    pub fn take(&mut self, record: &[u8]) -> Option<Captured> {
        let (header, body) = Header::read_from_prefix(record).ok()?;
        let missing_pieces = if header.kind == SAMPLE {
            let partial = Partial::new(&SampleRecord::read_from_prefix(body).ok()?.0);
            self.by_lane.entry(header.lane).insert_entry(partial).get().missing_pieces
        } else {
            let partial = self.by_lane.get_mut(&header.lane)?;
            partial.add(&header, body.get(..header.length as usize)?);
            partial.missing_pieces
        };
        if missing_pieces > 0 {
            return None;
        }
        self.by_lane.remove(&header.lane).map(|partial| partial.captured)
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::{FromZeros, IntoBytes};

    use super::*;
    use crate::core::model::Memory;

    const TOP: Address = 0x7000;

    fn sample(lane: u32, tid: i32, pieces: u16) -> Vec<u8> {
        let record = SampleRecord { tid, pieces, extent: 3, registers: [TOP; _], ..SampleRecord::new_zeroed() };
        [Header { kind: SAMPLE, lane, length: 0, address: 0 }.as_bytes(), record.as_bytes()].concat()
    }

    /// Like the program's, it has more room than it uses.
    fn piece(lane: u32, kind: u16, address: Address, bytes: &[u8]) -> Vec<u8> {
        [Header { kind, lane, length: bytes.len() as u16, address }.as_bytes(), bytes, &[0xff; 8]].concat()
    }

    #[test]
    fn the_pieces_of_two_cpus_find_their_own_samples_and_a_hole_keeps_its_room() {
        let records = [
            sample(0, 10, 3),
            piece(0, STACK, TOP, &[1, 2]),
            sample(1, 11, 1),
            sample(2, 12, 0),
            piece(0, STACK, TOP + 4, &[5]),
            piece(1, KERNEL_CHAIN, 0, &77u64.to_ne_bytes()),
            piece(0, ASKED, 0x100, &[6]),
        ];
        let mut assembler = Assembler::default();
        let done: Vec<Sample> = records.iter().filter_map(|record| Some(assembler.take(record)?.sample)).collect();
        assert_eq!(done.iter().map(|sample| sample.tid).collect::<Vec<_>>(), [12, 11, 10]);
        assert!(matches!(&done[1].kernel, KernelStack::Addresses(chain) if chain == &[77]));
        let snapshot = done[2].snapshot().unwrap();
        assert_eq!(snapshot.stack, [1, 2, HOLE, HOLE, 5]);
        assert_eq!((snapshot.extent, snapshot.answers.u8(0x100)), (Extent::Unreadable, Some(6)));
    }
}
