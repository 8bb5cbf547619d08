//! Calls of functions as a source, by uprobes and kprobes. It follows the processes of its scope and what they map.

pub mod cost;
mod limit;
mod site;

use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};

use self::limit::Limit;
pub use self::site::{Place, Site, check};
use super::exact::{Action, Captured, Channel};
use super::governor::{Governor, Period};
use super::{Event, Loss, Pace, PerCpu, Request, Scope, Sleep, Source, Timed};
use crate::core::advice::Advice;
use crate::core::model::{Mapping, Pid, Sample, Timestamp, Token};
use crate::core::process::Process;

const MAX_PROBES: usize = 512;
/// Between looks for the blocks that have been freed.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// Knows the symbols, which sources do not.
pub trait Finder: Send {
    /// Those that a process has now, or will have if it maps a file that is known already.
    fn sites(&mut self, process: Process) -> Vec<Site>;

    /// How long each call of a site is held.
    fn cost(&self) -> Duration {
        cost::of_uprobe()
    }

    /// Whether a new mapping may bring more.
    fn cares_for(&self, mapping: &Mapping) -> bool;

    /// Why there are none, and whether a file that is mapped later could change that.
    fn explain_absence(&mut self) -> (Advice, bool);
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tally {
    /// Each sample counts at once.
    All,
    /// Each is held until its block is freed.
    Unfreed,
}

/// A site of one process, with its probe unless that is out for the moment.
struct Watched {
    site: Site,
    probe: Option<site::Probe>,
}

pub struct FunctionProbes {
    request: Request,
    finder: Box<dyn Finder>,
    channel: Channel,
    /// Tells of new processes and mappings.
    side_band: PerCpu,
    watched: FxHashMap<(Pid, Place, Action), Watched>,
    has_had_site: bool,
    /// A command is a copy of us until its `exec`, whose time this becomes.
    starts: FxHashMap<Pid, Timestamp>,
    governor: Governor,
    limit: Limit,
    calls: u64,
    tally: Tally,
    held: FxHashMap<(Pid, Timestamp), Token>,
    next_sweep: Timestamp,
    /// Whether the probes are out for good, and what is held stays as it is.
    is_frozen: bool,
    notes: Vec<Advice>,
}

impl FunctionProbes {
    /// The request's event gives only the name, and a fixed period is in bytes for sites that weigh their calls.
    pub fn open(request: Request, finder: Box<dyn Finder>, tally: Tally, scope: Scope) -> Result<Self> {
        let channel = request.exact.as_ref().and_then(|exact| exact.channel());
        let channel = channel.ok_or_else(|| anyhow::anyhow!("probes need exact capture"))?;
        let governor = Governor::new(&request, Timestamp::now());
        channel.set_probe_period(governor.period().events);
        let (present, starts) = match scope {
            Scope::FromExec(command) => (vec![command], [(command.0, Timestamp::NEVER)].into_iter().collect()),
            _ => (scope.present(), FxHashMap::default()),
        };
        let mut this = Self {
            calls: channel.probes().map_or(0, |program| program.calls(channel.source())),
            side_band: PerCpu::open(Request::for_side_band(), scope)?,
            limit: Limit::new(finder.cost(), Timestamp::now()),
            request,
            finder,
            channel,
            watched: FxHashMap::default(),
            has_had_site: false,
            starts,
            governor,
            tally,
            held: FxHashMap::default(),
            next_sweep: Timestamp::BOOT,
            is_frozen: false,
            notes: Vec::new(),
        };
        for process in present {
            this.watch(process);
        }
        if let Some(failure) = this.notes.first().filter(|_| this.watched.values().all(|site| site.probe.is_none())) {
            return Err(failure.clone().into());
        }
        if !this.has_had_site {
            let (advice, may_come) = this.finder.explain_absence();
            if !may_come || this.starts.is_empty() {
                return Err(advice.into());
            }
        }
        Ok(this)
    }

    fn note(&mut self, note: Advice) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    fn arm_all(&mut self) {
        if self.limit.is_paused() || self.is_frozen {
            return;
        }
        let mut unarmed: Vec<_> = self.watched.iter_mut().filter(|(_, watched)| watched.probe.is_none()).collect();
        // No block may be followed before its free would be seen.
        unarmed.sort_by_key(|(_, watched)| (watched.site.action.is_sampled, !watched.site.action.frees));
        let mut failures = Vec::new();
        for (key, watched) in unarmed {
            match watched.site.open(Process(key.0), &self.channel) {
                Ok(probe) => watched.probe = Some(probe),
                Err(error) => failures.push((key.clone(), error)),
            }
        }
        for (key, error) in failures {
            self.watched.remove(&key);
            if Process(key.0).is_alive() {
                let cause = format!("the kernel refuses a probe for `{}`: {error}", self.request.event.name);
                self.note(Advice::new(cause, "try its caller, or a function that it calls"));
            }
        }
    }

    /// Tells whether the process has got a new site.
    fn watch(&mut self, process: Process) -> bool {
        if process == Process::current() {
            return false;
        }
        let count = self.watched.len();
        for site in self.finder.sites(process) {
            self.has_had_site = true;
            if self.watched.len() == MAX_PROBES {
                let cause =
                    format!("`{}` lacks some calls: {MAX_PROBES} probes are the limit", self.request.event.name);
                self.note(Advice::new(cause, "record fewer processes, or name the function in full"));
                break;
            }
            self.watched.entry((process.0, site.place.clone(), site.action)).or_insert(Watched { site, probe: None });
        }
        let has_grown = self.watched.len() > count;
        self.arm_all();
        has_grown
    }

    fn follow_processes(&mut self) {
        let (mut events, mut changed) = (Vec::new(), FxHashSet::default());
        self.side_band.drain(&mut events);
        for Timed { time, event } in events {
            match event {
                Event::Exec { pid, .. } => {
                    self.starts.entry(pid).and_modify(|start| *start = time.min(*start));
                    changed.insert(pid);
                }
                Event::Fork { pid, parent, .. } if pid != parent => changed.extend([pid]),
                Event::Map { pid, mapping } if self.finder.cares_for(&mapping) => changed.extend([pid]),
                Event::Exit { pid, tid } if pid == tid => {
                    // The first thread's probes end with it, and any others need new ones.
                    site::close_all(self.watched.extract_if(|key, _| key.0 == pid).filter_map(|(_, site)| site.probe));
                    changed.insert(pid);
                }
                _ => {}
            }
        }
        for process in changed.into_iter().map(Process).filter(|process| process.is_alive()) {
            if self.watch(process) {
                let name = &self.request.event.name;
                let cause = format!("`{name}` lacks the calls of a new process or library in its first milliseconds");
                self.note(Advice::new(cause, "for a command's own libraries, give the file's whole path"));
            }
        }
    }

    fn receive(&mut self, delivery: Vec<Captured>, out: &mut Vec<Timed>) {
        for Captured { period, time, sample, .. } in delivery {
            if self.is_frozen || self.starts.get(&sample.pid).is_some_and(|start| time < *start) {
                continue;
            }
            let weight = self.governor.weigh(Period { events: period, ..self.governor.period() });
            let mut sample = Sample { probe: self.request.probe, weight, ..sample };
            if self.tally == Tally::Unfreed {
                sample.token = Some(*self.held.entry((sample.pid, time)).or_insert_with(Token::fresh));
                sample.is_allocation = true;
            }
            out.push(Event::from(sample).at(time));
        }
    }

    fn sweep(&mut self, out: &mut Vec<Timed>) {
        self.next_sweep = Timestamp::now() + SWEEP_INTERVAL;
        let Some(mut program) = self.channel.probes().filter(|_| !self.held.is_empty() && !self.is_frozen) else {
            return;
        };
        let Some(live) = program.live_samples() else { return };
        out.extend(self.held.extract_if(|key, _| !live.contains(key)).map(|(_, token)| Event::Release(token).now()));
        // What has ended gives its memory back, unless the recording ends with it.
        let pids: FxHashSet<Pid> = self.held.keys().map(|(pid, _)| *pid).collect();
        for pid in pids.into_iter().filter(|pid| !Process(*pid).is_alive() && !self.watched.is_empty()) {
            program.forget(pid);
        }
    }

    fn take_probes_out(&mut self) -> Vec<std::thread::JoinHandle<()>> {
        site::close_all(self.watched.values_mut().filter_map(|watched| watched.probe.take()))
    }

    fn keep_to_limit(&mut self, out: &mut Vec<Timed>) {
        let (now, was_paused) = (Timestamp::now(), self.limit.is_paused());
        let calls = self.channel.probes().map_or(0, |program| program.calls(self.channel.source()));
        self.limit.observe(calls - std::mem::replace(&mut self.calls, calls), now);
        if self.limit.is_paused() && !was_paused && self.tally == Tally::Unfreed && !self.is_frozen {
            self.sweep(out);
            self.is_frozen = true;
            let cause = format!(
                "the allocator got more than {} calls a second, so its uprobes were taken out; the profile has what was \
                 not freed until then",
                self.limit.calls_a_second()
            );
            self.note(Advice::new(cause, "start the program with `stackweave record -e nativemem --live`"));
        }
        if self.limit.is_paused() {
            self.take_probes_out();
        } else if was_paused {
            self.arm_all();
        }
        if let Some(period) = self.governor.advise(now) {
            self.governor.adopt(period);
            self.channel.set_probe_period(period.events);
        }
    }

    fn tell_what_was_left_out(&mut self) {
        let (name, paused_for) = (self.request.event.name.clone(), std::mem::take(&mut self.limit.paused_for));
        if !paused_for.is_zero() && !self.is_frozen {
            let cause = format!(
                "`{name}` had more than {} calls a second, so its probes were out for {:.1} s; the calls of that time \
                 are missing",
                self.limit.calls_a_second(),
                paused_for.as_secs_f64()
            );
            self.note(Advice::new(cause, "go by the shares and not by the total, or probe a rarer function"));
        }
    }
}

impl Source for FunctionProbes {
    fn drain(&mut self, out: &mut Vec<Timed>) {
        // The samples are read first, so that the `exec` before each is known.
        let delivery = self.channel.receive();
        self.follow_processes();
        self.receive(delivery.samples, out);
        if delivery.lost > 0 {
            out.push(Event::Lost { loss: Loss::KernelRing, count: delivery.lost }.now());
        }
        self.keep_to_limit(out);
        if self.next_sweep.has_come() {
            self.sweep(out);
        }
        out.extend(self.notes.drain(..).map(|note| Event::Note(note).now()));
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        [self.channel.waker()].into_iter().chain(self.side_band.wakers()).collect()
    }

    fn pace(&self) -> Pace {
        Pace::default()
    }

    fn arm(&mut self, sleep: Sleep) {
        self.channel.arm(sleep);
    }

    fn flush(&mut self, out: &mut Vec<Timed>) {
        self.next_sweep = Timestamp::BOOT;
        self.tell_what_was_left_out();
        self.drain(out);
    }

    fn finish(&mut self, out: &mut Vec<Timed>) {
        if !self.has_had_site {
            let (absence, _) = self.finder.explain_absence();
            self.note(absence);
        }
        self.notes.extend(self.governor.note_on_period(&self.request.event.name));
        let unsampled = self.channel.probes().map_or(0, |program| program.unsampled_calls(self.channel.source()));
        if unsampled > 0 {
            let name = &self.request.event.name;
            self.note(Advice::fact(format!(
                "the total of `{name}` lacks {unsampled} calls that came after the last sample"
            )));
        }
        self.flush(out);
        for closing in self.take_probes_out() {
            let _ = closing.join();
        }
    }

    fn is_done(&self) -> bool {
        self.side_band.is_done()
    }
}
