//! The events that a profile is made of, and what each weighs.

use super::metadata::Type;
use crate::core::profile::Metric;

/// In the order of a profile's metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Sampled {
    Execution,
    CpuTime,
    Wall,
    Tlab,
    Allocation,
    LiveObject,
    Monitor,
    Park,
    Malloc,
    NativeLock,
    /// A thread in a native method, whether it runs or waits.
    NativeMethod,
    /// One of our own, for an event that JFR has no type for.
    Other,
}

impl Sampled {
    pub fn metric(self) -> Metric {
        let (name, unit) = match self {
            Self::Execution => ("cpu", "count"),
            Self::CpuTime => ("cpu-time", "samples"),
            Self::Wall => ("wall", "samples"),
            Self::Tlab => ("alloc", "bytes"),
            // The two kinds count the same bytes, so they must not be added.
            Self::Allocation => ("alloc-sample", "bytes"),
            Self::LiveObject => ("live", "bytes"),
            Self::Monitor => ("lock", "microseconds"),
            Self::Park => ("park", "microseconds"),
            Self::Malloc => ("nativemem", "bytes"),
            Self::NativeLock => ("nativelock", "microseconds"),
            Self::NativeMethod => ("native", "samples"),
            Self::Other => ("other", "count"),
        };
        Metric::new(name, unit)
    }

    pub fn weighs_its_duration(self) -> bool {
        matches!(self, Self::Monitor | Self::Park | Self::NativeLock)
    }
}

/// The indices of a sample's fields.
pub struct Layout {
    pub sampled: Sampled,
    pub time: Option<usize>,
    pub duration: Option<usize>,
    pub thread: Option<usize>,
    pub stack: Option<usize>,
    pub state: Option<usize>,
    pub class: Option<usize>,
    /// The first that is not 0 counts. With none, the sample weighs 1.
    pub weights: Vec<usize>,
    pub measure: Option<usize>,
}

pub enum Role {
    Sample(Layout),
    Setting,
    Pause,
    Process,
    /// Ours: what the samples of a type count.
    Measure,
    /// Ours: a thread's process.
    Thread,
}

pub fn role(kind: &Type) -> Option<Role> {
    let (sampled, weights): (_, &[&str]) = match kind.name.as_str() {
        "jdk.ExecutionSample" => (Sampled::Execution, &[]),
        "jdk.CPUTimeSample" => (Sampled::CpuTime, &[]),
        "jdk.NativeMethodSample" => (Sampled::NativeMethod, &[]),
        "profiler.WallClockSample" => (Sampled::Wall, &["samples"]),
        "jdk.ObjectAllocationInNewTLAB" => (Sampled::Tlab, &["tlabSize", "allocationSize"]),
        "jdk.ObjectAllocationOutsideTLAB" => (Sampled::Tlab, &["allocationSize"]),
        "jdk.ObjectAllocationSample" => (Sampled::Allocation, &["weight"]),
        "profiler.LiveObject" => (Sampled::LiveObject, &["allocationSize"]),
        "jdk.JavaMonitorEnter" => (Sampled::Monitor, &[]),
        "jdk.ThreadPark" => (Sampled::Park, &[]),
        "profiler.Malloc" => (Sampled::Malloc, &["size"]),
        "profiler.NativeLock" => (Sampled::NativeLock, &[]),
        "stackweave.Sample" => (Sampled::Other, &["weight"]),
        "jdk.ActiveSetting" => return Some(Role::Setting),
        "jdk.GCPhasePause" => return Some(Role::Pause),
        "jdk.JVMInformation" => return Some(Role::Process),
        "stackweave.Measure" => return Some(Role::Measure),
        "stackweave.Thread" => return Some(Role::Thread),
        _ => return None,
    };
    let any = |names: &[&str]| names.iter().find_map(|name| kind.field(name));
    Some(Role::Sample(Layout {
        sampled,
        time: kind.field("startTime"),
        duration: any(&["duration", "timeSpan"]),
        thread: any(&["sampledThread", "eventThread"]),
        stack: kind.field("stackTrace"),
        state: kind.field("state"),
        class: any(&["objectClass", "monitorClass", "parkedClass"]),
        weights: weights.iter().filter_map(|name| kind.field(name)).collect(),
        measure: kind.field("measure"),
    }))
}
