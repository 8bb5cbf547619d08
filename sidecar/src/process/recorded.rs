//! The view of a process of a `perf.data`. Its pid means nothing now, and only its files are left.

use std::path::PathBuf;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::Root;
use super::view::{FileOrigin, Jitdump, Machine, PerfMap, ProcessView, perf_map_path};
use crate::core::model::{Mapping, Pid};

type BuildIds = FxHashMap<PathBuf, String>;

pub struct RecordedMachine(Rc<BuildIds>);

impl RecordedMachine {
    pub fn new(build_ids: BuildIds) -> Self {
        Self(Rc::new(build_ids))
    }
}

impl Machine for RecordedMachine {
    fn view(&self, pid: Pid, _: Option<&dyn ProcessView>) -> Box<dyn ProcessView> {
        Box::new(RecordedProcess { map_path: perf_map_path(pid), build_ids: self.0.clone() })
    }
}

struct RecordedProcess {
    map_path: PathBuf,
    build_ids: Rc<BuildIds>,
}

impl ProcessView for RecordedProcess {
    fn file_origin(&self, mapping: &Mapping) -> Option<FileOrigin<'_>> {
        Some(FileOrigin::Recorded { build_id: self.build_ids.get(&mapping.path).map(String::as_str) })
    }

    fn perf_map(&self) -> Option<PerfMap<'_>> {
        Some(PerfMap::Finished { path: &self.map_path })
    }

    fn jitdump(&self, mapping: &Mapping) -> Option<Jitdump> {
        Some(Jitdump { file: Root::open_own_file(mapping.original_path()).ok()?, clock_offset: 0 })
    }
}
