//! Events, one for each CPU, whose samples copy the stack: inherited ones on tasks, or those of a cgroup or of all.

mod bursts;
mod busiest;
mod family;
mod open;
mod origins;
mod sets;
mod task;
mod wake_limit;

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::Result;
use linux_perf_event_reader::{EventRecord, RawEventRecord, RecordParseInfo, SampleRecord};

use self::busiest::Busiest;
use self::family::{CENSUS_INTERVAL, Cover, Family};
pub use self::open::MAX_TASK_EVENTS;
use self::open::{Opener, Role, SetKind};
use self::origins::Admission;
use self::sets::EventSets;
pub use self::task::Task;
use self::wake_limit::WakeLimit;
use super::cpu_rings::{self, CpuRing};
use super::exact::{Captured, Channel, Exact};
use super::governor::{Governor, Period};
use super::request::Tracing;
use super::{Event, Loss, Pace, Rate, Request, Scope, Sleep, Source, Timed, decode, perf, wakeups};
use crate::core::advice::{Advice, Right};
use crate::core::model::{Pid, Sample, State, Timestamp, UserStack};
use crate::core::process::Process;

const RETRY: Duration = Duration::from_secs(5);

pub struct PerCpu {
    request: Request,
    rings: Vec<CpuRing>,
    layout: RecordParseInfo,
    family: Family,
    sets: EventSets,
    governor: Governor,
    /// Under exact capture the samples come by it, and the rings have only the other records.
    channel: Option<Channel>,
    /// Whether a task has inherited an event in the moment before the program was put on it.
    lacks_program: bool,
    wake_limit: WakeLimit,
    own_pid: Pid,
    next_change: Timestamp,
    notes: Vec<Advice>,
}

/// What decides whether a sample counts, and for how much.
struct Identity {
    event_id: u64,
    pid: Pid,
    tid: Pid,
    time: Timestamp,
    /// Where the kernel chooses it.
    period: Option<u64>,
}

/// `field` is the offset of `prev_state` in a record of `sched:sched_switch`.
fn state(record: &SampleRecord<'_>, field: usize) -> Option<State> {
    Some(match record.raw?.as_slice().get(field)? {
        0 => State::Preempted,
        2 => State::Uninterruptible,
        _ => State::Interruptible,
    })
}

impl PerCpu {
    pub fn open(mut request: Request, scope: Scope) -> Result<Self> {
        let channel =
            if request.event.takes_program() { request.exact.as_ref().and_then(Exact::channel) } else { None };
        if channel.is_none() {
            request.exact = None;
        }
        let (rings, note) = cpu_rings::map(&request)?;
        let governor = Governor::new(&request, Timestamp::now());
        let period = governor.period();
        let mut this = Self {
            layout: perf::parse_info(&open::builder(&request, SetKind { period, role: Role::Steady }))?,
            channel,
            lacks_program: false,
            wake_limit: WakeLimit::default(),
            request,
            rings,
            family: Family::new(scope),
            sets: EventSets::default(),
            governor,
            own_pid: Process::current().0,
            next_change: Timestamp::BOOT,
            notes: note.into_iter().collect(),
        };
        this.reopen(period).map_err(|error| perf::explain(&this.request.event, &error))?;
        Ok(this)
    }

    fn sets_and_opener(&mut self) -> (&mut EventSets, Opener<'_>) {
        let open_events = self.sets.steady_events();
        let Self { request, channel, rings, family, sets, .. } = self;
        (sets, Opener { request, channel: channel.as_ref(), rings, family, open_events })
    }

    fn reopen(&mut self, period: Period) -> io::Result<()> {
        let start = Timestamp::now();
        if self.family.inherits_events() && self.sets_and_opener().1.lacks_room_for_tasks() {
            self.fall_back_from_per_thread_events();
        }
        let (sets, opener) = self.sets_and_opener();
        sets.replace_steady(&opener, period)?;
        self.family.thread_count = self.sets.steady_events() / self.rings.len();
        self.family.has_newcomers = false;
        self.lacks_program = false;
        self.governor.adopt(period);
        // Changes take no more than a tenth of the time.
        self.next_change = Timestamp::now() + 10 * start.elapsed();
        log::debug!("`{}` has {} events at {period:?}", self.request.event.name, self.sets.steady_events());
        Ok(())
    }

    /// For a scope with more threads than can have an event for each CPU.
    fn fall_back_from_per_thread_events(&mut self) {
        self.sets.end_bursts();
        if self.request.is_standby {
            let cause = "the target has too many threads for so many CPUs, so processes that it starts are not sampled";
            self.notes.push(Advice::new(cause, "record those with -p"));
            self.family.cover = Cover::Nothing;
        } else if perf::may_sample_cpus() {
            self.family.cover = Cover::WiderScope;
        } else {
            // Opening the others takes long, and each thread that starts meanwhile would inherit these.
            self.sets.close();
            let room = self.sets_and_opener().1.room_for_tasks();
            let cause = format!(
                "the target has too many threads for {} CPUs, so only the {room} that have been busiest of late are sampled, \
                 and no process that another starts",
                self.rings.len()
            );
            self.notes.push(Advice::new(cause, Right::Sample.or(&["`sysctl kernel.perf_event_paranoid=0`"])));
            let mut busiest = Busiest::default();
            busiest.look(self.family.tasks(), room);
            self.family.cover = Cover::Busiest(busiest);
        }
    }

    fn follow_busiest(&mut self, now: Timestamp) {
        if !matches!(&self.family.cover, Cover::Busiest(busiest) if now >= busiest.next_look) {
            return;
        }
        let (tasks, room, period) =
            (self.family.tasks(), self.sets_and_opener().1.room_for_tasks(), self.governor.period());
        if let Cover::Busiest(busiest) = &mut self.family.cover {
            busiest.look(tasks, room);
            let chosen = busiest.chosen.clone();
            let (sets, opener) = self.sets_and_opener();
            sets.move_to(&opener, &chosen, period);
        }
    }

    /// Whether new threads have inherited more events than the kernel should hold.
    fn has_outgrown_tasks(&self) -> bool {
        let sets = 1 + usize::from(self.sets.burst_schedule().is_some());
        self.family.inherits_events()
            && sets * self.family.thread_count * self.rings.len() > MAX_TASK_EVENTS / self.request.sharers
    }

    fn begin_bursts(&mut self, wanted: Duration) -> io::Result<()> {
        log::debug!("brief tasks crowd, so bursts begin");
        let (sets, opener) = self.sets_and_opener();
        sets.begin_bursts(&opener, wanted).inspect_err(|error| {
            let advice = perf::explain(&self.request.event, error);
            let cause = format!("tasks that live for under a millisecond are missed: {}", advice.cause);
            self.notes.push(Advice::new(cause, advice.cure));
        })
    }

    /// Fits the events to what has been seen of the target.
    fn adjust(&mut self, now: Timestamp) -> io::Result<()> {
        if self.has_outgrown_tasks() || self.family.has_newcomers && self.family.inherits_events() {
            self.sets.end_bursts();
            return self.reopen(self.governor.period());
        }
        if !self.governor.brief_tasks().is_some_and(|tasks| tasks.has_crowd(now)) {
            self.sets.end_bursts();
        } else if self.sets.burst_schedule().is_some() {
            return Ok(());
        } else if let Some(wanted) = self.request.clock_period()
            && wanted >= bursts::SHORTEST_SERVED
            && self.family.inherits_events()
            && self.governor.allows(bursts::period())
        {
            return self.begin_bursts(wanted);
        }
        match self.governor.advise(now) {
            Some(period) => self.reopen(period),
            None if self.lacks_program => self.reopen(self.governor.period()),
            None => Ok(()),
        }
    }

    /// `None` for a sample that does not count.
    fn weigh(&mut self, Identity { event_id, pid, tid, time, period }: Identity) -> Option<u64> {
        let origin = self.sets.origins.get(event_id, time)?;
        // Sampling our own reads and wake-ups would feed on itself.
        if pid <= 0 || pid == self.own_pid && !self.request.event.is_clock() {
            return None;
        }
        let period = match (self.sets.burst_schedule(), origin.kind.role) {
            (Some(schedule), Role::Steady) if schedule.covers(time) => return None,
            (Some(schedule), Role::Burst) if !self.family.awaits_exec(pid) => Period::fast(schedule.weigh(time)),
            (_, Role::Burst) => return None,
            (_, Role::Steady) => Period { events: period.unwrap_or(origin.kind.period.events), ..origin.kind.period },
        };
        let weight = match self.sets.origins.admit(tid, &origin) {
            Admission::First => self.governor.weigh(period.with_tail()),
            Admission::Later => self.governor.weigh(period),
            Admission::Duplicate => 0,
        };
        (weight > 0).then_some(weight)
    }

    fn sample(&mut self, event_id: u64, record: &SampleRecord<'_>, time: Timestamp) -> Option<Sample> {
        let weight =
            self.weigh(Identity { event_id, pid: record.pid?, tid: record.tid?, time, period: record.period })?;
        let state = self.request.state_field.and_then(|field| state(record, field));
        let mut sample = Sample { probe: self.request.probe, weight, state, ..decode::sample(record) };
        if self.channel.is_some() {
            self.lacks_program = true;
            sample.user = UserStack::Missing;
        }
        Some(sample)
    }

    /// Appends the program's samples, and tells whether any was novel.
    fn receive(&mut self, events: &mut Vec<Timed>) -> bool {
        let Some(delivery) = self.channel.as_ref().map(Channel::receive) else { return false };
        let mut has_novel_sample = false;
        for Captured { event_id, period, time, state, is_novel, sample, .. } in delivery.samples {
            // Even a sample that does not count has marked its place as seen.
            has_novel_sample |= is_novel;
            let period = matches!(self.request.rate, Rate::Frequency(_)).then_some(period);
            if let Some(weight) = self.weigh(Identity { event_id, pid: sample.pid, tid: sample.tid, time, period }) {
                let state = self.request.switches.then_some(state);
                events.push(Event::from(Sample { probe: self.request.probe, weight, state, ..sample }).at(time));
            }
        }
        if delivery.lost > 0 {
            events.push(Event::Lost { loss: Loss::KernelRing, count: delivery.lost }.now());
        }
        has_novel_sample
    }

    fn decode(&mut self, raw: &RawEventRecord<'_>) -> Option<Timed> {
        let time = decode::time(raw);
        let event = match raw.parse().ok()? {
            EventRecord::Sample(record) => match self.request.tracing {
                Some(tracing) => {
                    let origin = self.sets.origins.get(raw.id()?, time)?;
                    self.governor.weigh(origin.kind.period);
                    match tracing {
                        Tracing::Waking { woken } => wakeups::wakeup(&record, woken)?,
                        Tracing::Timer { expiry } => wakeups::timeout(&record, expiry)?,
                        Tracing::CallEntry { argument } => {
                            decode::call(&record, Some(decode::field(&record, argument)?))?
                        }
                        Tracing::CallExit => decode::call(&record, None)?,
                    }
                }
                None => self.sample(raw.id()?, &record, time)?.into(),
            },
            other => decode::side_band(raw, other)?,
        };
        Some(event.at(time))
    }

    fn read_rings(&mut self, out: &mut Vec<Timed>) {
        let mut events = Vec::new();
        // First, so that the records of all mappings that its samples need are there.
        let has_novel_sample = self.receive(&mut events);
        let mut rings = std::mem::take(&mut self.rings);
        for ring in &mut rings {
            ring.ring.drain(self.layout, |raw| events.extend(self.decode(raw)));
        }
        self.rings = rings;
        events.sort_by_key(|timed| timed.time);
        self.wake_limit.observe(&events, has_novel_sample, Timestamp::now());
        let (sets, opener) = self.sets_and_opener();
        sets.adopt_orphans(&opener, &events);
        events.retain_mut(|timed| self.follow(timed));
        out.append(&mut events);
    }

    /// Keeps track of the processes, and tells whether an event is to be passed on.
    fn follow(&mut self, Timed { time, event }: &mut Timed) -> bool {
        self.family.observe(event);
        self.sets.origins.observe(event);
        let (pid, comes_from_all_sources) = match *event {
            Event::Wakeup(ref mut wakeup) => {
                if !self.family.has_member(wakeup.sample.pid) {
                    wakeups::leave_outside(wakeup);
                }
                return true;
            }
            Event::Sample(ref sample) => return self.family.includes(sample.pid),
            Event::Fork { pid, .. } | Event::Exec { pid, .. } | Event::Rename { pid, .. } => (pid, true),
            Event::Exit { pid, .. }
            | Event::Map { pid, .. }
            | Event::Call { pid, .. }
            | Event::SwitchOut { pid, .. }
            | Event::SwitchIn { pid, .. } => (pid, false),
            Event::Lost { loss, count } => {
                self.governor.observe(event, *time);
                let burst_period = self.sets.burst_schedule().map(|schedule| Period::fast(schedule.weight()));
                let count = self.governor.wanted_of(count, burst_period.unwrap_or(self.governor.period()));
                *event = Event::Lost { loss, count };
                return true;
            }
            _ => return true,
        };
        if !self.family.includes(pid) {
            return false;
        }
        if self.family.inherits_events() {
            self.governor.observe(event, *time);
        }
        !comes_from_all_sources || self.request.side_band || self.request.switches
    }

    /// Turns one thread's events off, and tells whether that could be done without touching another's.
    pub fn pause(&mut self, tid: Pid) -> bool {
        self.sets.pause(tid)
    }

    pub fn resume(&mut self, tid: Pid) {
        self.sets.resume(tid);
    }

    /// The threads that have events, where not all have.
    pub fn chosen_threads(&self) -> Option<&[Task]> {
        let Cover::Busiest(busiest) = &self.family.cover else { return None };
        Some(&busiest.chosen)
    }

    /// How many threads have ended within a millisecond of their start.
    pub fn fleeting_threads(&self) -> u64 {
        self.governor.brief_tasks().map_or(0, |tasks| tasks.fleeting_threads())
    }

    /// Whether each occurrence of the event gives a sample.
    pub fn samples_all(&self) -> bool {
        self.governor.period().events == 1
    }

    pub fn scope(&self) -> &Scope {
        &self.family.scope
    }
}

impl Source for PerCpu {
    fn drain(&mut self, out: &mut Vec<Timed>) {
        self.read_rings(out);
        let now = Timestamp::now();
        self.family.take_census(now);
        self.follow_busiest(now);
        if now >= self.next_change
            && let Err(error) = self.adjust(now)
        {
            log::debug!("`{}` stays as it is: {error}", self.request.event.name);
            self.next_change = Timestamp::now() + RETRY;
        }
        self.sets.switch_bursts();
        out.extend(self.notes.drain(..).map(|note| Event::Note(note).at(now)));
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        let mut wakers: Vec<_> = self.channel.iter().map(Channel::waker).chain(self.sets.waker()).collect();
        if self.wake_limit.heeds_side_band() || !self.request.wakes_for_each_record() {
            wakers.extend(self.rings.iter().map(|ring| perf::descriptor(&ring.owner)));
        }
        wakers
    }

    fn pace(&self) -> Pace {
        let is_at_rest = self.governor.is_at_rest() && self.sets.burst_schedule().is_none();
        let Some(channel) = &self.channel else {
            // A clock's samples come evenly, and a ring wakes the pump when it is a quarter full.
            return if self.request.event.is_clock() { Pace::POLLED } else { Pace::default() };
        };
        let at_rest =
            if self.family.needs_census() { Pace { drain_interval: CENSUS_INTERVAL, ..Pace::ANY } } else { Pace::ANY };
        self.wake_limit.pace.and(if is_at_rest && !channel.has_mail() { at_rest } else { Pace::POLLED })
    }

    fn arm(&mut self, sleep: Sleep) {
        if let Some(channel) = &self.channel {
            channel.arm(sleep);
        }
    }

    fn finish(&mut self, out: &mut Vec<Timed>) {
        self.sets.origins.end_all(Timestamp::now());
        self.read_rings(out);
        for ring in self.rings.iter().filter(|ring| ring.ring.may_have_overflowed()) {
            if let Err(error) = ring.elicit_loss() {
                let cause = format!("samples may have been lost on CPU {} that are not counted: {error}", ring.cpu);
                out.push(Event::Note(Advice::new(cause, "lower -F or --stack-size")).now());
            }
        }
        let mut last = Vec::new();
        self.read_rings(&mut last);
        last.retain(|timed| !matches!(timed.event, Event::Rename { pid, .. } if pid == self.own_pid));
        out.append(&mut last);
        let is_of_cpus = matches!(self.family.cover, Cover::Scope | Cover::WiderScope);
        let served = if is_of_cpus { self.sets.steady_events() } else { self.rings.len() };
        if perf::online_cpus().len() > served && served > 0 {
            out.push(
                Event::Note(Advice::new(
                    "CPUs have come online during the recording, and were not sampled",
                    "record again",
                ))
                .now(),
            );
        }
        self.sets.close();
        out.extend(self.governor.note_on_period(&self.request.event.name).map(|note| Event::Note(note).now()));
    }

    fn is_done(&self) -> bool {
        self.family.has_ended()
    }
}
