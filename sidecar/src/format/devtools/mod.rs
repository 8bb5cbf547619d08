//! The .cpuprofile and .heapprofile of Chrome's DevTools and of Node: `Profiler.Profile` and
//! `HeapProfiler.SamplingHeapProfile` in the DevTools protocol.

mod read;
mod write;

pub(super) use read::{CpuNode, CpuProfile, HeapNode, Sample, read_cpu, read_heap};
use serde::{Deserialize, Serialize};
pub(super) use write::write;

const ROOT: &str = "(root)";
const IDLE: &str = "(idle)";

/// Lines and columns count from 0, and are -1 where there are none.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct CallFrame {
    function_name: String,
    #[serde(skip_deserializing)]
    script_id: String,
    url: String,
    line_number: i64,
    column_number: i64,
}

impl Default for CallFrame {
    fn default() -> Self {
        Self::named("")
    }
}

impl CallFrame {
    fn named(name: &str) -> Self {
        Self {
            function_name: name.into(),
            script_id: "0".into(),
            url: String::new(),
            line_number: -1,
            column_number: -1,
        }
    }
}
