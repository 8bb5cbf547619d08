//! `perf.data`, unwound and named by our own stages.

use std::ffi::OsStr;
use std::io::{Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::Result;
use linux_perf_data::{PerfFile, PerfFileReader, PerfFileRecord};
use linux_perf_event_reader::{EventRecord, SamplingPolicy};
use rustc_hash::FxHashMap;

use super::perf_header::{self, damaged};
use crate::advice::{Advice, refuse};
use crate::profile::{Metric, Profile};
use crate::record::{Detail, Origin, Tap, Weaver};
use crate::sample::{Event, Mark, Sample, decode};
use crate::symbol::{Kernel, KernelNames};

pub const MAGIC: &[u8] = b"PERFILE2";
const KERNEL: &str = "[kernel.kallsyms]";

fn build_ids(file: &PerfFile) -> FxHashMap<PathBuf, String> {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    file.build_ids()
        .unwrap_or_default()
        .into_values()
        .map(|known| (OsStr::from_bytes(&known.path).into(), hex(&known.build_id)))
        .collect()
}

/// The running kernel's symbols serve only a recording of the same kernel, and each boot moves them.
fn kernel(file: &PerfFile, anchor: Option<(String, u64)>) -> KernelNames {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let notes: String =
        std::fs::read("/sys/kernel/notes").unwrap_or_default().iter().map(|byte| format!("{byte:02x}")).collect();
    let is_same = match build_ids(file).get(&PathBuf::from(KERNEL)).filter(|_| !notes.is_empty()) {
        Some(id) => notes.contains(id.as_str()),
        None => file.os_release().ok().flatten().is_none_or(|recorded| recorded == release.trim()),
    };
    let kernel = if is_same { Kernel::running() } else { Kernel::parse(std::io::empty()) };
    let slide =
        anchor.and_then(|(symbol, then)| Some(kernel.address_of(&symbol)?.wrapping_sub(then)).filter(|_| then != 0));
    KernelNames::known(kernel, slide.unwrap_or(0))
}

/// With `total`, a sample weighs its period.
pub(super) fn read(
    mut source: impl Read + Seek,
    detail: &Detail,
    total: bool,
    warnings: &mut Vec<Advice>,
) -> Result<Profile> {
    crate::target::raise_descriptor_limit();
    perf_header::check(&mut source)?;
    let PerfFileReader { mut perf_file, mut record_iter } = PerfFileReader::parse_file(source).map_err(damaged)?;
    let attributes = perf_file.event_attributes().iter().take(Profile::MAX_METRICS);
    let (metrics, periods): (Vec<Metric>, Vec<u64>) = attributes
        .map(|event| {
            (
                Metric::of_perf(event.name().unwrap_or("samples"), total),
                if let SamplingPolicy::Period(period) = event.attr.sampling_policy { period.get() } else { 1 },
            )
        })
        .unzip();
    let (mut early, mut anchor, mut weaver, mut end) = (Vec::new(), None, None::<Weaver>, 0);
    loop {
        let (index, raw) = match record_iter.next_record(&mut perf_file) {
            Ok(Some(PerfFileRecord::EventRecord { attr_index, record })) => (attr_index, record),
            Ok(Some(PerfFileRecord::UserRecord(record))) if matches!(record.record_type.record_type().0, 81 | 83) => {
                refuse!("it is compressed (`perf record -z`)", "convert the output of `perf script -i FILE`")
            }
            Ok(Some(_)) => continue,
            Ok(None) => break,
            Err(error) if weaver.is_none() => return Err(damaged(error)),
            Err(error) => {
                break warnings.push(Advice::fact(format!("only the start of a damaged perf.data was read: {error}")));
            }
        };
        let event = match raw.parse() {
            Ok(EventRecord::Sample(record)) if index < periods.len() => {
                let weight = if total { record.period.unwrap_or(periods[index]) } else { 1 };
                Some(Event::Sample(Box::new(Sample { probe: index as u8, weight, ..decode::sample(&record) })))
            }
            Ok(record) => decode::side_band(&raw, record),
            Err(_) => None,
        };
        let (Some(event), time) = (event, raw.timestamp().unwrap_or(0)) else { continue };
        match (&event, &mut weaver) {
            (Event::Map { pid: -1, mapping }, _) => {
                let symbol = mapping.path.to_str().and_then(|path| path.strip_prefix(KERNEL));
                anchor = anchor.or(symbol.map(|symbol| (symbol.to_owned(), mapping.offset)));
            }
            (_, Some(weaver)) => {
                weaver.take(event.at(time));
                weaver.end_batch(time);
            }
            (Event::Sample(_), None) => {
                let taps = (0..metrics.len() as u16)
                    .map(|metric| vec![Tap { metric, times: 1, over: 1, only_locks: false }])
                    .collect();
                let origin =
                    Origin::File { build_ids: build_ids(&perf_file), kernel: Some(kernel(&perf_file, anchor.take())) };
                let weaver = weaver.insert(Weaver::new(metrics.clone(), taps, detail.clone(), origin, time));
                early.drain(..).chain([event.at(time)]).for_each(|timed| weaver.take(timed));
            }
            (_, None) => early.push(event.at(time)),
        }
        end = end.max(time);
    }
    let (profile, summary) = weaver.map(|mut weaver| weaver.cut(end, Mark::End)).unwrap_or_default();
    warnings.extend(summary.causes());
    Ok(Profile { start: None, ..profile })
}
