//! `diff --fail-above`: which functions have grown by more than a limit and than sampling noise explains.

use anyhow::Result;

use crate::core::advice::{Advice, refuse};
use crate::core::format::report::{self, Change};
use crate::core::profile::{Comparison, Profile, View};

const EXIT_GROWN: u8 = 3;
/// A gate that lets so many points more than its limit pass is told to be coarse.
const COARSE: f64 = 5.0;
/// A growth must pass the limit by so many standard errors.
const MARGIN: f64 = 2.0;
/// It must also be so many, as among hundreds of functions some are off by three.
const CERTAINTY: f64 = 3.5;

/// Folded text whose rarest stack weighs so much counts bytes or nanoseconds.
const LEAST_AMOUNT: u64 = 100_000;

/// How many samples a metric rests on. A time or a size does not tell, and is taken to be made of its smallest weights.
pub fn samples(profile: &Profile, metric: u16) -> f64 {
    let (measured, total) = (&profile.metrics[usize::from(metric)], profile.total(metric));
    let weights = profile.weights.iter().filter(|(key, weight)| key.metric == metric && **weight > 0);
    let smallest = weights.map(|(_, weight)| *weight).min().unwrap_or(1);
    if measured.noun() == "samples" && smallest < LEAST_AMOUNT {
        return total as f64;
    }
    if let Some(timeline) = &profile.timeline {
        return timeline.moments.iter().filter(|moment| profile.is_row_of(moment.row, metric)).count() as f64;
    }
    total as f64 / smallest as f64
}

pub struct Gate {
    /// In points of percent, as all else here.
    pub limit: f64,
    /// Before and after.
    pub samples: [f64; 2],
    /// The part of the whole after that the shares count from, which `--include` makes less than 1.
    pub shown: f64,
    /// If not, the whole has its own noise.
    pub is_normalised: bool,
}

struct Excess<'a> {
    name: &'a str,
    growth: f64,
    allowed: f64,
    below_leaf: usize,
}

impl Gate {
    /// Returns the exit status.
    pub fn judge(&self, comparison: &Comparison, view: &View) -> Result<u8> {
        let [before, after] = self.samples;
        if before.min(after) == 0.0 {
            refuse!(
                "--fail-above cannot judge a profile with no samples",
                "record for longer, or while the program is busy"
            );
        }
        let (changes, _) = report::changes(comparison, view);
        let excesses = self.excesses(&changes);
        for excess in excesses.iter().take(10) {
            let cause = format!(
                "{} has grown by {:.1} points, where {:.1} would pass",
                excess.name, excess.growth, excess.allowed
            );
            Advice::fact(cause).print("error");
        }
        if !excesses.is_empty() {
            let cause = "the gate allows for sampling noise, but not for runs that differ, as in a JIT's warm-up";
            Advice::new(
                cause,
                "if one build fails against itself, record for longer and leave the start out with --from",
            )
            .print("note");
        }
        let most = self.allowed(50.0);
        if excesses.is_empty() && most > self.limit + COARSE {
            let cause = format!(
                "with {before:.0} and {after:.0} samples, a growth of up to {most:.0} points may pass for noise"
            );
            Advice::new(cause, "record for longer, or with a higher -F").print("warning");
        }
        Ok(if excesses.is_empty() { 0 } else { EXIT_GROWN })
    }

    /// The most that passes for a function with this share.
    fn allowed(&self, share: f64) -> f64 {
        let part = (share / 100.0).clamp(0.0, 1.0);
        let variance = if self.is_normalised { part * (1.0 - part) } else { part };
        let error = 100.0 * (variance * self.samples.iter().map(|count| 1.0 / count.max(1.0)).sum::<f64>()).sqrt();
        (self.limit + MARGIN * error).max(CERTAINTY * error)
    }

    /// By a function's self or its total share, greatest first. Of callers that have grown alike, only the innermost.
    fn excesses<'a>(&self, changes: &'a [Change]) -> Vec<Excess<'a>> {
        let mut excesses = Vec::new();
        for change in changes {
            let shares =
                change.before.into_iter().zip(change.after).map(|(old, new)| [old * self.shown, new * self.shown]);
            let each = shares.map(|[old, new]| Excess {
                name: &change.name,
                growth: new - old,
                allowed: self.allowed((old + new) / 2.0),
                below_leaf: change.below_leaf,
            });
            excesses.extend(each.filter(|own| own.growth > own.allowed).max_by(|a, b| a.growth.total_cmp(&b.growth)));
        }
        excesses.sort_by(|a, b| b.growth.total_cmp(&a.growth).then(a.below_leaf.cmp(&b.below_leaf)));
        excesses.dedup_by_key(|excess| [excess.growth, excess.allowed]);
        excesses
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of 200 pairs of runs, in which each sample falls to one of many functions by these shares.
    fn failures(samples: usize, shares: [[f64; 3]; 2]) -> usize {
        let mut random = fastrand::Rng::with_seed(1);
        let mut run = |shares: [f64; 3]| {
            let mut seen = [0.0; 43];
            for _ in 0..samples {
                let point = 100.0 * random.f64();
                let wide = (0..3).find(|last| point < shares[..=*last].iter().sum());
                seen[wide.unwrap_or_else(|| random.usize(3..43))] += 100.0 / samples as f64;
            }
            seen
        };
        let gate = Gate { limit: 3.0, samples: [samples as f64; 2], shown: 1.0, is_normalised: true };
        let mut fails = || {
            let change = |(old, new)| Change { name: String::new(), before: [old; 2], after: [new; 2], below_leaf: 0 };
            let changes: Vec<_> = run(shares[0]).into_iter().zip(run(shares[1])).map(change).collect();
            !gate.excesses(&changes).is_empty()
        };
        (0..200).filter(|_| fails()).count()
    }

    #[test]
    fn a_chain_of_callers_does_not_hide_the_function_that_has_grown() {
        let gate = Gate { limit: 3.0, samples: [5000.0; 2], shown: 1.0, is_normalised: true };
        let change = |(name, below_leaf): (&str, usize)| Change {
            name: name.into(),
            before: [0.0, 20.0],
            after: [0.0, 40.0],
            below_leaf,
        };
        let changes = [("main", 3), ("validate", 1), ("handle", 2)].map(change);
        assert!(gate.excesses(&changes).iter().map(|excess| excess.name).eq(["validate"]));
    }

    #[test]
    fn equal_runs_pass_and_ten_more_points_fail() {
        assert_eq!([100, 1000, 5000].map(|samples| failures(samples, [[40.0, 20.0, 10.0]; 2])), [0; 3]);
        assert_eq!(failures(4000, [[40.0, 20.0, 10.0], [30.0, 30.0, 10.0]]), 200);
    }
}
