//! The events of a `perf.data`.

mod header;

use std::ffi::OsStr;
use std::io::{Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use linux_perf_data::{PerfFile, PerfFileReader, PerfFileRecord, PerfRecordIter};
use linux_perf_event_reader::{EventRecord, SamplingPolicy};
use rustc_hash::FxHashMap;

pub use self::header::damaged;
use super::{Event, Timed, decode};
use crate::core::advice::refuse;
use crate::core::model::{Address, Arch, Pid, Probe, Sample};
use crate::core::process::Release;

const KERNEL: &str = "[kernel.kallsyms]";
const KERNEL_PID: Pid = -1;
/// `PERF_RECORD_COMPRESSED` and `PERF_RECORD_COMPRESSED2` (tools/lib/perf/include/perf/event.h).
const COMPRESSED: [u32; 2] = [81, 83];

/// An event that was recorded. Its index is its probe.
pub struct RecordedEvent {
    pub name: String,
    period: u64,
}

/// The kernel that it was recorded under.
pub struct RecordedKernel {
    pub build_id: Option<String>,
    pub release: Option<String>,
    /// A symbol and its address then. Each boot moves the kernel.
    pub anchor: Option<(String, Address)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Weighing {
    OneEach,
    ByPeriod,
}

pub enum Next {
    Event(Timed),
    End,
    Damaged(String),
}

pub struct PerfData<R: Read> {
    file: PerfFile,
    records: PerfRecordIter<R>,
    pub events: Vec<RecordedEvent>,
    weighing: Weighing,
    arch: Arch,
    anchor: Option<(String, Address)>,
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

impl RecordedKernel {
    /// The running kernel's symbols serve only a recording of the same kernel.
    pub fn is_running(&self) -> bool {
        let notes = hex(&std::fs::read("/sys/kernel/notes").unwrap_or_default());
        if let Some(id) = &self.build_id
            && !notes.is_empty()
        {
            return notes.contains(id.as_str());
        }
        self.release.as_ref().is_none_or(|recorded| *recorded == Release::running().0)
    }
}

impl<R: Read + Seek> PerfData<R> {
    /// The samples of any events past `max_events` are left out.
    pub fn open(mut source: R, weighing: Weighing, max_events: usize) -> Result<Self> {
        header::check(&mut source)?;
        let PerfFileReader { perf_file, record_iter } = PerfFileReader::parse_file(source).map_err(damaged)?;
        let machine = perf_file.arch().ok().flatten();
        let arch = match machine.map_or(Some(Arch::HOST), Arch::named) {
            Some(arch) => arch,
            None if perf_file.event_attributes().iter().all(|event| event.attr.sample_regs_user == 0) => Arch::HOST,
            None => refuse!(
                "its stacks are those of a processor that is neither x86-64 nor arm64",
                "convert the output of `perf script -i FILE`"
            ),
        };
        let mut events = Vec::new();
        for event in perf_file.event_attributes().iter().take(max_events) {
            let period = if let SamplingPolicy::Period(period) = event.attr.sampling_policy { period.get() } else { 1 };
            events.push(RecordedEvent { name: event.name().unwrap_or("samples").into(), period });
        }
        Ok(Self { file: perf_file, records: record_iter, events, weighing, arch, anchor: None })
    }

    pub fn build_ids(&self) -> FxHashMap<PathBuf, String> {
        let known = self.file.build_ids().unwrap_or_default().into_values();
        known.map(|file| (OsStr::from_bytes(&file.path).into(), hex(&file.build_id))).collect()
    }

    /// Its anchor is known by the first sample.
    pub fn kernel(&self) -> RecordedKernel {
        RecordedKernel {
            build_id: self.build_ids().remove(Path::new(KERNEL)),
            release: self.file.os_release().ok().flatten().map(str::to_owned),
            anchor: self.anchor.clone(),
        }
    }

    pub fn next_event(&mut self) -> Result<Next> {
        loop {
            let (index, raw) = match self.records.next_record(&mut self.file) {
                Ok(Some(PerfFileRecord::EventRecord { attr_index, record })) => (attr_index, record),
                Ok(Some(PerfFileRecord::UserRecord(record))) => {
                    if COMPRESSED.contains(&record.record_type.record_type().0) {
                        refuse!("it is compressed (`perf record -z`)", "convert the output of `perf script -i FILE`");
                    }
                    continue;
                }
                Ok(None) => return Ok(Next::End),
                Err(error) => return Ok(Next::Damaged(error.to_string())),
            };
            let event = match raw.parse() {
                Ok(EventRecord::Sample(record)) => self.events.get(index).map(|event| {
                    let weight = match self.weighing {
                        Weighing::OneEach => 1,
                        Weighing::ByPeriod => record.period.unwrap_or(event.period),
                    };
                    Event::from(Sample { probe: index as Probe, weight, ..decode::sample_of(self.arch, &record) })
                }),
                Ok(record) => decode::side_band(&raw, record),
                Err(_) => None,
            };
            match event {
                Some(Event::Map { pid: KERNEL_PID, mapping }) => {
                    if let Some(symbol) = mapping.path.to_str().and_then(|path| path.strip_prefix(KERNEL)) {
                        self.anchor.get_or_insert((symbol.to_owned(), mapping.offset));
                    }
                }
                Some(event) => return Ok(Next::Event(event.at(decode::time(&raw)))),
                None => {}
            }
        }
    }
}
