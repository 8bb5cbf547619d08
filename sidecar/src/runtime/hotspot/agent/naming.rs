//! Holds the agent's samples back until it has named their methods.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;
use stackweave_wire::control::{MethodName, Request, Supplement};

use super::link::Link;
use super::trace::{AgentSample, SharedKnowledge};
use crate::core::model::Timestamp;
use crate::core::source::Timed;

const IDS_IN_A_REQUEST: usize = 2000;
const MAX_NAMED: usize = 200_000;
const MAX_WAITING: usize = 20_000;

enum Waiting {
    Sample(Box<AgentSample>),
    /// It must not overtake its sample.
    Settlement(Timed),
}

pub struct Naming {
    jvm: SharedKnowledge,
    /// The oldest is first.
    waiting: VecDeque<Waiting>,
    named: FxHashSet<u64>,
    asked: FxHashSet<u64>,
    to_ask: Vec<u64>,
}

impl Naming {
    pub fn new(jvm: SharedKnowledge) -> Self {
        Self {
            jvm,
            waiting: VecDeque::new(),
            named: FxHashSet::default(),
            asked: FxHashSet::default(),
            to_ask: Vec::new(),
        }
    }

    pub fn learn(&mut self, mut names: Vec<(u64, Option<MethodName>)>) {
        names.retain(|(id, _)| self.asked.remove(id));
        self.named.extend(names.iter().map(|(id, _)| id));
        self.jvm.learn(names);
    }

    pub fn learn_details(&mut self, supplement: Supplement) {
        if let Supplement::Method { id, descriptor, inlined } = supplement
            && self.asked.contains(&id)
        {
            self.jvm.learn_details(id, &descriptor, inlined);
        }
    }

    pub fn add_sample(&mut self, sample: AgentSample, out: &mut Vec<Timed>) {
        let mut is_named = true;
        for id in sample.trace.frames.iter().map(|frame| frame.function).filter(|id| !self.named.contains(id)) {
            is_named = false;
            if self.asked.len() < MAX_NAMED && self.asked.insert(id) {
                self.to_ask.push(id);
            }
        }
        if is_named { out.push(sample.into()) } else { self.waiting.push_back(Waiting::Sample(Box::new(sample))) }
    }

    pub fn add_settlements(&mut self, settlements: Vec<Timed>, out: &mut Vec<Timed>) {
        if self.waiting.is_empty() {
            out.extend(settlements);
        } else {
            self.waiting.extend(settlements.into_iter().map(Waiting::Settlement));
        }
    }

    pub fn ask(&mut self, link: &Link) {
        while let ids @ [_, ..] = &self.to_ask[..self.to_ask.len().min(IDS_IN_A_REQUEST)]
            && link.send(&Request::Name(ids.to_vec()))
        {
            self.to_ask.drain(..ids.len());
        }
    }

    fn must_wait(&self, sample: &AgentSample, overdue: Timestamp) -> bool {
        let is_named = sample.trace.frames.iter().all(|frame| self.named.contains(&frame.function));
        !is_named && sample.time > overdue && self.waiting.len() < MAX_WAITING
    }

    /// Passes on what has its names by now, and what is from before `overdue`.
    pub fn release(&mut self, overdue: Timestamp, out: &mut Vec<Timed>) {
        loop {
            if matches!(self.waiting.front(), Some(Waiting::Sample(sample)) if self.must_wait(sample, overdue)) {
                return;
            }
            match self.waiting.pop_front() {
                Some(Waiting::Sample(sample)) => out.push((*sample).into()),
                Some(Waiting::Settlement(settlement)) => out.push(settlement),
                None => break,
            }
        }
        if self.named.len() > MAX_NAMED {
            self.named.clear();
            self.jvm.start_over();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }
}
