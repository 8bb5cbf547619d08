//! What a server is told of a window: its series' name and labels, and its values in the usual units.

use std::collections::BTreeMap;

use anyhow::Result;

use super::server::Protocol;
use crate::core::advice::refuse;
use crate::core::model::Pid;
use crate::core::process::Process;
use crate::core::profile::{Metric, Owner, Profile};

/// Reads `KEY=VALUE`. OpenTelemetry's keys have dots.
pub fn parse(label: &str, protocol: Protocol) -> Result<(String, String)> {
    let is_key = |key: &str| {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '.' && protocol == Protocol::Otlp;
        key.starts_with(|c: char| c.is_ascii_alphabetic()) && key.chars().all(is_allowed)
    };
    match label
        .split_once('=')
        .filter(|(key, value)| is_key(key) && !value.is_empty() && !value.contains(['{', '}', ',', '=']))
    {
        Some((key, value)) => Ok((key.into(), value.into())),
        None => refuse!(
            "`{label}` is no label",
            "write KEY=VALUE, with letters, digits and _ in the key, and none of {{ }} , = in the value"
        ),
    }
}

/// Container runtimes name a container's cgroup after its 64 hex digits.
fn container(process: Process, protocol: Protocol) -> Option<String> {
    let groups = process.read("cgroup").ok()?;
    let length = if protocol == Protocol::Otlp { 64 } else { 12 };
    groups.split(|c: char| !c.is_ascii_hexdigit()).rfind(|word| word.len() == 64).map(|id| id[..length].to_owned())
}

/// One process's part of a window.
pub struct Series {
    /// As in `shop{host=a,pid=7}`.
    pub name: String,
    pub profile: Profile,
}

/// Time is in nanoseconds.
fn in_usual_units(metric: &Metric) -> (Metric, u64) {
    let (name, unit, factor) = match (metric.name.as_str(), metric.unit.as_str(), metric.period) {
        ("cpu", _, Some(period)) => ("cpu".into(), "nanoseconds", period),
        ("alloc", ..) => ("alloc_space".into(), "bytes", 1),
        ("lock", ..) => ("mutex_duration".into(), "nanoseconds", 1000),
        // The server takes any name with `cpu` in it for time on a CPU.
        ("offcpu", ..) => ("block_duration".into(), "nanoseconds", 1000),
        (name @ ("wall" | "stall" | "ttsp"), ..) => (name.into(), "nanoseconds", 1000),
        (name, unit, _) => (name.replace(|c: char| !c.is_ascii_alphanumeric(), "_"), unit, 1),
    };
    (Metric { name, unit: unit.into(), period: metric.period }, factor)
}

/// With several processes in the window, each gets a series if it is still there to be told apart.
pub fn split(window: &Profile, service: Option<&str>, given: &[(String, String)], protocol: Protocol) -> Vec<Series> {
    let host = nix::unistd::gethostname().map(|name| name.to_string_lossy().into_owned()).unwrap_or_default();
    let is_single = window.owners.iter().all(|owner| owner.pid == window.owners[0].pid);
    let plain = |text: &str, is_kept: fn(char) -> bool| text.replace(|c: char| !is_kept(c), "_");
    let name = |pid: Pid, process: &str, program: &str| {
        let service = plain(service.unwrap_or(process), |c| c.is_ascii_alphanumeric() || "_.-".contains(c));
        // A pid for each brief process would make series without end.
        let pid = Some(pid).filter(|pid| is_single || Process(*pid).is_alive());
        let found = [
            ("host", Some(host.clone())),
            ("pid", pid.map(|pid| pid.to_string())),
            ("container", pid.and_then(|pid| container(Process(pid), protocol))),
            ("process", Some(process.into())),
            ("program", Some(program.into())),
        ];
        let found = found.into_iter().filter_map(|(key, value)| {
            Some((
                key.to_owned(),
                plain(&value.filter(|value| !value.is_empty())?, |c| !c.is_control() && !"{},=".contains(c)),
            ))
        });
        let labels: BTreeMap<String, String> =
            found.chain([("service_name".into(), service.clone())]).chain(given.iter().cloned()).collect();
        format!(
            "{service}{{{}}}",
            labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
        )
    };
    let mut names = BTreeMap::new();
    let of_owner: Vec<String> = window
        .owners
        .iter()
        .zip(window.programs())
        .map(|(owner, program)| {
            names.entry((owner.pid, &owner.process)).or_insert_with(|| name(owner.pid, &owner.process, program)).clone()
        })
        .collect();
    let (mut all, mut stack) = (BTreeMap::<(&str, u16), Profile>::new(), Vec::new());
    for (key, weight) in &window.weights {
        let (metric, factor) = in_usual_units(&window.metrics[usize::from(key.metric)]);
        let empty =
            || Profile { metrics: vec![metric], start: window.start, duration: window.duration, ..Profile::default() };
        let profile = all.entry((&of_owner[key.owner as usize], key.metric)).or_insert_with(empty);
        window.stacks.read(key.stack, &mut stack);
        for frame in &mut stack {
            let old = &window.frames[*frame as usize];
            *frame = profile.frames.get_index_of(old).map_or_else(|| profile.frame(old.clone()), |index| index as u32);
        }
        let Owner { thread, tid, .. } = &window.owners[key.owner as usize];
        let owner = profile.owner(match protocol {
            // It would make a series of each thread.
            Protocol::Pyroscope => Owner::default(),
            Protocol::Otlp => Owner { thread: thread.clone(), tid: *tid, ..Owner::default() },
        });
        profile.add(0, owner, &stack, weight.saturating_mul(factor), None);
    }
    all.into_iter().map(|((name, _), profile)| Series { name: name.into(), profile }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::model::{Frame, Kind};

    #[test]
    fn a_series_has_safe_labels_no_threads_and_nanoseconds() {
        let mut window = Profile { metrics: vec![Metric::new("offcpu", "microseconds")], ..Profile::default() };
        let frame = window.frame(Frame::new("wait", Kind::Native));
        for tid in [1, 2] {
            let owner = window.owner(Owner { process: "a{b=c}".into(), pid: -7, tid, ..Owner::default() });
            window.add(0, owner, &[frame], 3, None);
        }
        let [series] = &split(&window, None, &[parse("host=h", Protocol::Pyroscope).unwrap()], Protocol::Pyroscope)[..]
        else {
            panic!("not one series")
        };
        assert_eq!(series.name, "a_b_c_{host=h,pid=-7,process=a_b_c_,service_name=a_b_c_}");
        assert_eq!(series.profile.metrics, [Metric::new("block_duration", "nanoseconds")]);
        assert_eq!(series.profile.weights.values().collect::<Vec<_>>(), [&6000]);
        assert!(["a", "1=b", "a=", "a=b,c"].iter().all(|label| parse(label, Protocol::Pyroscope).is_err()));
    }
}
