//! The soak's samples, and those of them whose stack the workload cannot have.

use std::collections::BTreeMap;

use crate::recording::{Recording, Stacks};

/// What a workload's source rules out.
#[derive(Clone, Copy)]
pub struct Truth {
    pub workload: &'static str,
    /// Frames that every recording of its CPU time has, so that the other pattern is known to have had something to match.
    pub usual: &'static str,
    pub impossible: &'static str,
    /// The greatest part of the samples that may be impossible.
    pub bound: f64,
}

#[derive(Default)]
struct Count {
    samples: u64,
    impossible: f64,
    bound: f64,
}

#[derive(Default)]
pub struct Tally(BTreeMap<&'static str, Count>);

/// A wait and its waker are two threads' stacks, and the waker's has its leaf first.
fn of_single_threads(stacks: &Stacks) -> Stacks {
    let mut text = String::new();
    for line in stacks.0.lines() {
        let (stack, weight) = line.rsplit_once(' ').expect("folded text");
        let (waiter, waker) = stack.split_once(";--;").unwrap_or((stack, ""));
        text += &format!("{waiter} {weight}\n");
        if !waker.is_empty() {
            text += &format!("{} {weight}\n", waker.rsplit(';').collect::<Vec<_>>().join(";"));
        }
    }
    Stacks(text)
}

impl Tally {
    /// Where samples have weights, the impossible ones count by their share of the weight.
    pub fn add(&mut self, truth: Truth, recording: &Recording) {
        let samples = recording.count("samples");
        let impossible = of_single_threads(&recording.stacks).only(truth.impossible);
        let count = self.0.entry(truth.workload).or_default();
        count.samples += samples as u64;
        count.bound = truth.bound;
        if !impossible.0.is_empty() {
            count.impossible += samples * impossible.weight("") / recording.stacks.weight("");
            println!("impossible in `{}`:{}", recording.run.command(), impossible.heaviest());
        }
    }

    pub fn samples(&self) -> u64 {
        self.0.values().map(|count| count.samples).sum()
    }

    pub fn merge(&mut self, other: Self) {
        for (workload, more) in other.0 {
            let count = self.0.entry(workload).or_default();
            count.samples += more.samples;
            count.impossible += more.impossible;
            count.bound = more.bound;
        }
    }

    #[track_caller]
    pub fn assert_bounds(&self) {
        assert!(self.0.values().all(|count| count.impossible <= count.bound * count.samples as f64), "{self}");
    }
}

impl std::fmt::Display for Tally {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        writeln!(f, "| Workload | Samples | Impossible |\n|---|---|---|")?;
        for (workload, count) in &self.0 {
            writeln!(f, "| {workload} | {} | {:.0} |", count.samples, count.impossible.ceil())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_waker_s_frames_are_not_taken_for_the_waiter_s() {
        let stacks = of_single_threads(&Stacks("java;red;wait;--;wake;blue;producer 7\njava;red;blue 2\n".into()));
        assert_eq!(stacks.weight("red.*blue"), 2.0);
        assert_eq!(stacks.weight("^producer;blue;wake$"), 7.0);
    }
}
