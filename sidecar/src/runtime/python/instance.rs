//! Puts each run of Python's frames in the place of the native frame that interprets it.
//!
//! ```text
//! native stack                   Python's frames
//! | _PyEval_EvalFrameDefault |   callback
//! |   anchor                 |<- (entry)
//! | list_sort                |
//! | _PyEval_EvalFrameDefault |   rank, main, <module>
//! |   anchor                 |<- (entry)
//! ```
//!
//! Each run has an anchor in its native frame. So no run can land in another's place, however the interpreter was compiled.

use std::ops::Range;

use super::ask::{self, ADDRESS_MASK};
use super::code::{Codes, Found};
use super::layout::{Entry, FIRST_NATIVE_OWNER, Layout};
use super::threads;
use crate::core::advice::Advice;
use crate::core::arch::Cursor;
use crate::core::model::{
    Address, Arch, Ask, Frame, Memory, Pid, RawFrame, RuntimeFrame, RuntimeId, Stop, Tier, Timestamp,
};
use crate::core::runtime::{Durability, Findings, Host, Instance, PerfMapUse, Status};
use crate::core::unwind::{RuntimeUnwinder, Step, Surroundings, Walk};

const MAX_RUN: usize = 4096;
/// The number of no function.
const LOST: u32 = u32::MAX;
/// What `-X perf` calls the code through which it enters each function.
const TRAMPOLINE: &str = "py::";

/// The frames that one native frame interprets.
struct Run {
    /// Newest first.
    frames: Vec<RawFrame>,
    /// `None` if the run could not be read to its end.
    anchor: Option<Address>,
    /// The newest frame of the next run.
    older: Address,
}

struct Reader {
    layout: Layout,
    codes: Codes,
    ask: Option<Ask>,
}

#[derive(Default)]
struct Counts {
    /// Of the samples in the interpreter: those that have got their frames, and those that have not.
    with_frames: u64,
    without_frames: u64,
    /// Of the first, those that have not got them all.
    too_deep: u64,
}

pub struct PythonInstance {
    id: RuntimeId,
    arch: Arch,
    /// The address of `_PyRuntime`.
    runtime: Address,
    /// All its code, and that of `_PyEval_EvalFrameDefault` but for the parts that the compiler has moved away.
    text: Range<Address>,
    interpreter: Range<Address>,
    /// Or why its frames cannot be read.
    reader: Result<Reader, Advice>,
    is_exact: bool,
    counts: Counts,
    /// Of the present walk.
    next_run: Option<Run>,
    is_counted: bool,
}

impl Reader {
    /// `record` is the run's `_PyCFrame`, where that is its anchor.
    fn run(&mut self, id: RuntimeId, newest: Address, record: Address, around: &Surroundings<'_>) -> Option<Run> {
        let (fields, copied) = (self.layout.frame, around.answers);
        let mut run = Run { frames: Vec::new(), anchor: None, older: Some(newest).filter(|frame| *frame != 0)? };
        for _ in 0..MAX_RUN {
            let frame = run.older;
            let (Entry::Flagged(field) | Entry::OnStack { owner: field }) = fields.entry;
            let (Some(mark), Some(older)) = (copied.u8(frame.wrapping_add(field)), copied.word(frame, fields.previous))
            else {
                break;
            };
            run.older = older;
            if matches!(fields.entry, Entry::OnStack { .. }) && mark >= FIRST_NATIVE_OWNER {
                return Some(Run { anchor: Some(frame), ..run });
            }
            let (code, instruction) =
                (copied.word(frame, fields.code)? & ADDRESS_MASK, copied.word(frame, fields.instruction)?);
            let own = |function, line: u32| RuntimeFrame {
                runtime: id,
                function,
                position: line as i32,
                tier: Tier::Optimised,
            };
            match self.codes.find(code, instruction, copied, around.memory) {
                Found::Function { number, line } => run.frames.push(RawFrame::Runtime(own(number, line))),
                Found::Lost => run.frames.push(RawFrame::Runtime(own(LOST, 0))),
                Found::Shim => {}
            }
            if matches!(fields.entry, Entry::Flagged(_)) && mark != 0 {
                return Some(Run { anchor: Some(record), ..run });
            }
        }
        Some(run)
    }

    fn first_run(&mut self, id: RuntimeId, runtime: Address, around: &Surroundings<'_>) -> Option<Run> {
        let current = around.answers.u64(around.answers.starts_after(ask::mark(runtime, &self.layout))?.next()?)?;
        let newest =
            self.layout.thread.record.map_or(Some(current), |record| around.answers.word(current, record.frame))?;
        self.run(id, newest, current, around)
    }

    fn run_after(&mut self, id: RuntimeId, run: &Run, walk: &Walk<'_>) -> Option<Run> {
        let (anchor, mut next_record) = (run.anchor?, 0);
        if let (Entry::Flagged(_), Some(record)) = (self.layout.frame.entry, self.layout.thread.record) {
            next_record = walk.stack.word(anchor.wrapping_add(record.previous)).ok()?;
        }
        self.run(id, run.older, next_record, walk.around)
    }
}

impl PythonInstance {
    pub fn detect(host: &Host<'_>) -> Option<Self> {
        let (module, name) = (host.module, host.module.library.name());
        if module.file.section(".PyRuntime").is_none() && !name.starts_with("python") && !name.starts_with("libpython")
        {
            return None;
        }
        let [runtime, interpreter, version] =
            module.file.addresses(["_PyRuntime", "_PyEval_EvalFrameDefault", "Py_Version"]);
        let (runtime, interpreter) = (runtime?, interpreter?);
        let length = module.rule(interpreter).map_or(0, |rule| rule.function.end as u64);
        let text = module.file.section(".text")?;
        let loaded = |start: Address, length: u64| {
            start.wrapping_add(host.bias)..start.wrapping_add(host.bias).wrapping_add(length)
        };
        let layout = Layout::read(&module.file, version, runtime).and_then(|layout| match host.process.memory() {
            Some(_) => Ok(layout),
            None => Err("its memory cannot be read".into()),
        });
        let reader =
            layout.map(|layout| Reader { layout, codes: Codes::new(layout, host.preferences.lines), ask: None });
        Some(Self {
            id: host.id,
            arch: host.module.file.arch,
            runtime: runtime.wrapping_add(host.bias),
            text: loaded(text.address, text.size),
            interpreter: loaded(interpreter, length),
            reader: reader.map_err(|reason| {
                if host.process.is_alive() == Some(false) {
                    return Advice::fact("a Python process ended before it was read, so it has only native frames");
                }
                let cause = format!("Python's frames cannot be read from {name}: {reason}");
                Advice::new(cause, "start it with `-X perf`, which Python has from 3.12 on")
            }),
            is_exact: host.has_exact_capture,
            counts: Counts::default(),
            next_run: None,
            is_counted: false,
        })
    }

    fn count(&mut self, has_frames: bool) {
        if !std::mem::replace(&mut self.is_counted, true) {
            *if has_frames { &mut self.counts.with_frames } else { &mut self.counts.without_frames } += 1;
        }
    }

    /// The next run, if it belongs to the native frame that takes up these addresses.
    fn take_run(&mut self, frame: Range<Address>, is_interpreter: bool, walk: &Walk<'_>) -> Option<Run> {
        let run = self.next_run.take_if(|run| run.anchor.map_or(is_interpreter, |anchor| frame.contains(&anchor)))?;
        self.next_run = self.reader.as_mut().ok()?.run_after(self.id, &run, walk);
        Some(run)
    }
}

impl RuntimeUnwinder for PythonInstance {
    fn begin(&mut self, around: &Surroundings<'_>) {
        self.next_run = self.reader.as_mut().ok().and_then(|reader| reader.first_run(self.id, self.runtime, around));
        self.is_counted = false;
    }

    fn claims(&self, cursor: &Cursor, _: &Surroundings<'_>) -> bool {
        let code = if self.next_run.is_some() { &self.text } else { &self.interpreter };
        code.contains(&cursor.address().inside())
    }

    fn step(&mut self, walk: &mut Walk<'_>) -> Result<Step, Stop> {
        let (address, sp) = (walk.cursor.address(), walk.cursor.sp());
        let is_interpreter = self.interpreter.contains(&address.inside());
        let step = walk.native_caller();
        let Ok(Step::Caller(caller)) = &step else {
            walk.frames.extend((!is_interpreter).then_some(RawFrame::Code(address)));
            return step;
        };
        let run = self.take_run(sp..caller.sp(), is_interpreter, walk);
        let has_trampoline = (is_interpreter || run.is_some())
            && walk.around.code.jit_name(caller.address().inside()).is_some_and(|name| name.starts_with(TRAMPOLINE));
        match run {
            Some(run) if !has_trampoline && !run.frames.is_empty() => {
                self.count(true);
                walk.frames.extend(run.frames);
                if run.anchor.is_none() {
                    let is_too_deep = walk.frames.len() >= ask::FEWEST_FRAMES;
                    self.counts.too_deep += u64::from(is_too_deep);
                    walk.frames.push(RawFrame::Gap(if is_too_deep { Stop::TooDeep } else { Stop::Unwalkable }));
                }
            }
            _ => {
                // One that is starting or ending has no run of its own, but is followed by those of its callers.
                if is_interpreter && self.next_run.is_none() {
                    self.count(has_trampoline || run.is_some());
                }
                walk.frames.push(RawFrame::Code(address));
            }
        }
        step
    }
}

impl Instance for PythonInstance {
    fn status(&self) -> Status {
        Status {
            engine: "python",
            is_ready: self.reader.is_ok(),
            generates_code: false,
            // Its frames are copied from when its first thread has been seen.
            durability: if self.reader.is_ok() && self.ask().is_none() {
                Durability::Fleeting
            } else {
                Durability::WithAnswers
            },
            perf_map: PerfMapUse::Needed,
            cure_for_unnamed_code: None,
        }
    }

    fn catch_up(&mut self, memory: &dyn Memory, _: Timestamp) {
        if let Ok(Reader { layout, ask: ask @ None, .. }) = &mut self.reader {
            *ask = threads::lookup(self.arch, self.runtime, layout.thread, memory)
                .map(|lookup| ask::for_frames(self.runtime, layout, lookup));
        }
    }

    fn ask(&self) -> Option<&Ask> {
        self.reader.as_ref().ok()?.ask.as_ref()
    }

    fn first_thread_pointer(&self, tid: Pid, memory: &dyn Memory) -> Option<Address> {
        let fields = self.reader.as_ref().ok()?.layout.thread;
        let state =
            threads::states(self.runtime, fields, memory).find(|state| memory.int(*state, fields.tid) == Some(tid))?;
        self.arch.thread_pointer(memory.word(state, fields.descriptor)?, memory)
    }

    fn frame(&mut self, frame: RuntimeFrame) -> Option<Frame> {
        self.reader.as_ref().ok()?.codes.frame(frame.function, frame.position as u32)
    }

    fn findings(&mut self) -> Findings {
        let Counts { with_frames, without_frames, too_deep } = std::mem::take(&mut self.counts);
        let note = match &self.reader {
            _ if without_frames == 0 && (with_frames > 0 || self.reader.is_ok()) => None,
            Err(note) => Some(note.clone()),
            Ok(_) if self.is_exact => Some(Advice::fact(
                "some samples have `_PyEval_EvalFrameDefault` in place of Python's frames: a process's first ones, and \
                 those of a greenlet that is not running",
            )),
            Ok(_) => Some(Advice::new(
                "Python's frames are missing, since they change too fast for anything but exact capture",
                "use `--capture bpf`, for which `stackweave doctor` tells the needs; or from 3.12 on start it with `-X perf`",
            )),
        };
        let on_depth =
            (too_deep > 0).then(|| Advice::fact("only the innermost 500 or so of Python's frames are copied"));
        Findings { notes: note.into_iter().chain(on_depth).collect(), ..Findings::default() }
    }

    fn evict(&mut self) {
        if let Ok(reader) = &mut self.reader {
            reader.codes.evict();
        }
    }
}
