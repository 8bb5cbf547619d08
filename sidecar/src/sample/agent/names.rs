//! Holds the agent's samples back until it has named their methods.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;
use stackweave_wire::control::{MethodName, Request};

use crate::sample::link::Link;
use crate::sample::{Event, Timed};
use crate::target::Pid;

const IDS_IN_A_REQUEST: usize = 2000;
const MAX_NAMED: usize = 200_000;
const MAX_WAITING: usize = 20_000;

#[derive(Default)]
pub struct Names {
    /// Samples whose methods are being named, and what settles any sample after those. The oldest is first.
    waiting: VecDeque<Timed>,
    named: FxHashSet<u64>,
    asked: FxHashSet<u64>,
    to_ask: Vec<u64>,
}

fn methods(event: &Event) -> impl Iterator<Item = u64> {
    let part = if let Event::Sample(sample) = event { sample.agent.as_ref() } else { None };
    part.into_iter().flat_map(|part| &part.frames).map(|(id, _)| *id)
}

impl Names {
    pub fn learn(&mut self, pid: Pid, mut names: Vec<(u64, Option<MethodName>)>, out: &mut Vec<Timed>) {
        names.retain(|(id, _)| self.asked.remove(id));
        self.named.extend(names.iter().map(|(id, _)| id));
        // Before every sample that has waited for them.
        out.push(Event::Methods { pid, names: Some(names) }.at(1));
    }

    pub fn add_sample(&mut self, timed: Timed, out: &mut Vec<Timed>) {
        let mut is_named = true;
        for id in methods(&timed.event).filter(|id| !self.named.contains(id)) {
            is_named = false;
            if self.asked.len() < MAX_NAMED && self.asked.insert(id) {
                self.to_ask.push(id);
            }
        }
        if is_named { out.push(timed) } else { self.waiting.push_back(timed) }
    }

    /// They must not overtake their samples.
    pub fn add_settlements(&mut self, settlements: Vec<Timed>, out: &mut Vec<Timed>) {
        if self.waiting.is_empty() { out.extend(settlements) } else { self.waiting.extend(settlements) }
    }

    pub fn ask(&mut self, link: &Link) {
        while let ids @ [_, ..] = &self.to_ask[..self.to_ask.len().min(IDS_IN_A_REQUEST)]
            && link.send(&Request::Name(ids.to_vec()))
        {
            self.to_ask.drain(..ids.len());
        }
    }

    /// Passes on what has its names by now, and what is from before `overdue`.
    pub fn release(&mut self, pid: Pid, overdue: u64, out: &mut Vec<Timed>) {
        while let Some(Timed { time, event }) = self.waiting.front() {
            let is_named = methods(event).all(|id| self.named.contains(&id));
            if !is_named && *time > overdue && self.waiting.len() < MAX_WAITING {
                return;
            }
            out.extend(self.waiting.pop_front());
        }
        if self.named.len() > MAX_NAMED {
            self.named.clear();
            out.push(Event::Methods { pid, names: None }.now());
        }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }
}
