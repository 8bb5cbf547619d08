//! The pipeline on a process that stands still.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::core::format::{Format, Style};
use crate::core::model::{Arch, FileImage, Mapping, Memory, Pid, Registers, Sample, Snapshot, Timestamp, UserStack};
use crate::core::pipeline::{Circumstances, Detail, Pipeline, Routes, World};
use crate::core::process::{Machine, ProcessView};
use crate::core::profile::{Metric, View};
use crate::core::source::{Event, Mark};
use crate::core::symbol::{Elf, KernelNames};

const PID: Pid = 1;
const TIME: Timestamp = Timestamp::from_nanos(1_000_000_000);

/// A mapping of code.
#[derive(Clone, Serialize, Deserialize)]
pub struct Code {
    pub start: u64,
    pub end: u64,
    pub offset: u64,
    /// The file's name, without its directory. `None` for generated code.
    pub file: Option<String>,
}

/// What has been copied for a sample of a clock.
#[derive(Clone, Serialize, Deserialize)]
pub struct Copied {
    pub registers: [u64; 17],
    pub stack: Vec<u8>,
    /// What its runtime has asked for, by address.
    pub answers: Vec<(u64, Vec<u8>)>,
}

#[derive(Clone)]
pub struct StillProcess {
    pub code: Vec<Code>,
    pub files: BTreeMap<String, Arc<dyn FileImage>>,
    pub memory: Rc<dyn Memory>,
}

impl Machine for StillProcess {
    fn view(&self, _: Pid, _: Option<&dyn ProcessView>) -> Box<dyn ProcessView> {
        Box::new(self.clone())
    }
}

impl ProcessView for StillProcess {
    fn name(&self) -> Option<String> {
        Some(String::new())
    }

    fn memory(&self) -> Option<&dyn Memory> {
        Some(&*self.memory)
    }

    fn mappings(&self) -> Vec<Mapping> {
        let mapping = |code: &Code| {
            let path = code.file.as_ref().map(|name| format!("/tape/{name}")).unwrap_or_default().into();
            Mapping {
                range: code.start..code.end,
                offset: code.offset,
                executable: true,
                device: (0, 0),
                inode: 0,
                path,
            }
        };
        self.code.iter().map(mapping).collect()
    }

    fn file_image(&self, mapping: &Mapping) -> Option<Arc<dyn FileImage>> {
        self.files.get(&mapping.file_name()).cloned()
    }
}

pub struct Player {
    pipeline: Pipeline,
    arch: Arch,
}

impl Player {
    pub fn new(process: StillProcess) -> Self {
        let routes = Routes::direct(vec![Metric::new("cpu", "count")]);
        let arch = process
            .files
            .values()
            .find_map(|image| Elf::from_image(image.clone()))
            .map_or(Arch::HOST, |file| file.arch);
        Self { pipeline: Pipeline::new(routes, Detail::default(), World::of(process, KernelNames::none()), TIME), arch }
    }

    /// A sample's stack as folded text, with tiers.
    ///
    /// # Panics
    /// If a walker does.
    pub fn play(&mut self, copied: &Copied) -> String {
        let mut snapshot = Snapshot::new(Registers::of(self.arch, copied.registers), copied.stack.clone());
        for (address, bytes) in &copied.answers {
            snapshot.answers.push(*address, bytes);
        }
        let sample = Sample { pid: PID, tid: PID, weight: 1, user: UserStack::Copied(snapshot), ..Sample::default() };
        self.pipeline.take(Event::from(sample).at(TIME));
        let (profile, summary) = self.pipeline.cut(TIME, Mark::Window, Circumstances::default());
        assert!(summary.notes.iter().all(|note| !note.cause.contains("a bug")), "{:?}", summary.notes);
        let style = Style { view: View { tiers: true, ..View::default() }, ..Style::default() };
        let mut text = Vec::new();
        Format::Folded.write(&profile, None, &style, &mut text).expect("memory takes any write");
        String::from_utf8_lossy(&text).trim_end_matches(" 1\n").into()
    }
}
