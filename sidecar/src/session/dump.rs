//! One stack for each thread of a process: from `/proc` if it is blocked, and from a sample if it runs. The
//! runtimes add the tasks that no thread carries.

use std::time::Duration;

use rustc_hash::FxHashSet;

use crate::core::advice::Advice;
use crate::core::model::{Asks, Pid, Timestamp};
use crate::core::pipeline::{Circumstances, Detail, Pipeline, Routes, Summary, World};
use crate::core::process::{Process, ThisMachine, raise_descriptor_limit};
use crate::core::profile::{Metric, Profile};
use crate::core::runtime::{RUNTIMES, Settings, Status};
use crate::core::source::exact::{Exact, MAX_STACK};
use crate::core::source::perf::Access;
use crate::core::source::perf_event::PerfEvent;
use crate::core::source::{Event, Mark, PerCpu, Rate, Request, Scope, Source, Timed, blocked};
use crate::core::symbol::KernelNames;

/// The share of a CPU is measured over this long at least.
const MEASURING_TIME: Duration = Duration::from_millis(200);
/// On a busy machine a runnable thread may wait for a CPU.
const LONGEST_WAIT: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(3);
const SAMPLE_RATE: Rate = Rate::Period(1_000_000);

pub struct ThreadState {
    pub tid: Pid,
    pub name: String,
    /// The letter that `ps` shows.
    pub state: char,
    /// Its share of a CPU, if it lives.
    pub cpu: Option<f64>,
    /// The one that has ended its process.
    pub signal: Option<i32>,
}

pub struct ThreadDump {
    /// It has a row for each thread whose stack could be had, and with a `tid` of 0 for each task.
    pub profile: Profile,
    pub summary: Summary,
    pub threads: Vec<ThreadState>,
}

struct CpuReading {
    on_cpu: Duration,
    time: Timestamp,
}

impl CpuReading {
    fn of(process: Process, tid: Pid) -> Self {
        Self { on_cpu: process.run_time(tid).map_or(Duration::ZERO, |time| time.on_cpu), time: Timestamp::now() }
    }

    fn share_since(&self, earlier: &Self) -> f64 {
        let elapsed = (self.time - earlier.time).max(Duration::from_nanos(1));
        self.on_cpu.saturating_sub(earlier.on_cpu).div_duration_f64(elapsed).min(1.0)
    }
}

fn open_sampler(process: Process, exact: Option<Exact>) -> anyhow::Result<PerCpu> {
    let event = PerfEvent { exclude_kernel: Access::probe() != Access::Kernel, ..PerfEvent::clock() };
    PerCpu::open(Request { exact, ..Request::new(0, event, SAMPLE_RATE) }, Scope::Processes(vec![process]))
}

struct Dumper {
    process: Process,
    pipeline: Pipeline,
    threads: Vec<ThreadState>,
    /// The threads that have no stack yet.
    missing: FxHashSet<Pid>,
}

impl Dumper {
    fn take_first_of_each(&mut self, events: Vec<Timed>) {
        for timed in events {
            if matches!(&timed.event, Event::Sample(sample) if self.missing.remove(&sample.tid)) {
                self.pipeline.take(timed);
            }
        }
    }

    fn read_blocked(&mut self) {
        let mut events = Vec::new();
        for thread in &mut self.threads {
            if !self.missing.contains(&thread.tid) {
                continue;
            }
            thread.state = self.process.thread_state(thread.tid).unwrap_or('X');
            match thread.state {
                'R' => {}
                'X' | 'Z' => {
                    self.missing.remove(&thread.tid);
                }
                _ => match blocked::capture(self.process, thread.tid) {
                    Some(sample) => events.push(Event::from(sample).now()),
                    None if blocked::check(self.process).is_err() => {
                        self.missing.remove(&thread.tid);
                    }
                    None => thread.state = 'R',
                },
            }
        }
        self.take_first_of_each(events);
    }

    fn sample_running(&mut self, exact: Option<Exact>) {
        let mut sampler = open_sampler(self.process, exact)
            .map_err(|error| self.pipeline.note(Advice::of(&error.context("running threads have no stacks"))))
            .ok();
        let deadline = Timestamp::now() + LONGEST_WAIT;
        while !self.missing.is_empty() && !deadline.has_come() {
            std::thread::sleep(POLL_INTERVAL);
            self.read_blocked();
            if let Some(sampler) = &mut sampler {
                let mut events = Vec::new();
                sampler.drain(&mut events);
                self.take_first_of_each(events);
            }
        }
    }
}

pub(super) fn stacks_only(detail: Detail, world: World) -> Pipeline {
    Pipeline::new(Routes::direct(vec![Metric::unnamed()]), detail, world, Timestamp::now())
}

pub fn dump_threads(process: Process, detail: Detail, settings: Settings) -> ThreadDump {
    raise_descriptor_limit();
    let exact = Exact::load(0, MAX_STACK).ok();
    let asks = exact.clone().map(|exact| Box::new(exact) as Box<dyn Asks>);
    let mut pipeline = stacks_only(detail, World { asks, settings, ..World::live() });
    pipeline.tell_all_tasks_apart();
    pipeline.warm_up(process.0);
    if let Err(advice) = blocked::check(process) {
        pipeline.note(advice);
    }
    let tids = process.threads();
    let running = |&tid| ThreadState {
        tid,
        name: process.thread_name(tid).unwrap_or_default(),
        state: 'R',
        cpu: None,
        signal: None,
    };
    let threads = tids.iter().map(running).collect();
    let before: Vec<CpuReading> = tids.iter().map(|tid| CpuReading::of(process, *tid)).collect();
    let start = Timestamp::now();
    let mut dumper = Dumper { process, pipeline, threads, missing: tids.into_iter().collect() };
    dumper.read_blocked();
    if !dumper.missing.is_empty() {
        dumper.sample_running(exact);
    }
    for runtime in RUNTIMES {
        runtime.dump_tasks(process, &mut |timed| dumper.pipeline.take(timed));
    }
    std::thread::sleep(MEASURING_TIME.saturating_sub(start.elapsed()));
    for (thread, before) in dumper.threads.iter_mut().zip(&before) {
        thread.cpu = Some(CpuReading::of(process, thread.tid).share_since(before));
    }
    let (profile, summary) = dumper.pipeline.cut(Timestamp::now(), Mark::End, Circumstances::default());
    ThreadDump { profile, summary, threads: dumper.threads }
}

/// The runtimes that a process holds, and what they have to say.
pub fn runtimes_of(process: Process) -> (Vec<Status>, Vec<Advice>) {
    let mut pipeline = stacks_only(Detail::default(), World::of(ThisMachine, KernelNames::none()));
    pipeline.warm_up(process.0);
    let (_, summary) = pipeline.cut(Timestamp::now(), Mark::End, Circumstances::default());
    (pipeline.runtimes_of(process.0), summary.notes)
}
