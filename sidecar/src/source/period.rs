//! Keeps a clock out of step with the target's loops.
//!
//! A loop as long as the period is always sampled at the same point. Programs like the same round numbers that people
//! give as rates, so each clock runs a few percent fast, by a random amount, and the surplus is dropped at random.

use std::time::Duration;

use crate::core::model::nanos;

/// In millionths. The point sweeps a loop of the wanted period in at most 40 samples, and also one of 100 Hz at 99.
const RATIOS: std::ops::Range<u64> = 955_000..975_000;

/// The period at which to run a clock whose samples are wanted at this one.
pub fn out_of_step(wanted: Duration) -> Duration {
    Duration::from_nanos((wanted.as_nanos() * u128::from(fastrand::u64(RATIOS)) / 1_000_000).max(1) as u64)
}

/// The number of samples of the wanted period that a time makes, rounded at random so that sums are right.
pub fn samples_in(time: Duration, wanted: Duration) -> u64 {
    let wanted = nanos(wanted).max(1);
    nanos(time).saturating_add(fastrand::u64(..wanted)) / wanted
}

/// Keeps the samples of a far faster clock that hold a random point of each wanted period. Unlike a toss for each
/// sample, that adds no noise to the total.
#[derive(Default)]
pub struct Thinner {
    /// Since the start of the present wanted period.
    elapsed: Duration,
    point: Duration,
}

impl Thinner {
    /// The number of samples of the wanted period that one of this length makes.
    pub fn samples_in(&mut self, length: Duration, wanted: Duration) -> u64 {
        let mut from = self.elapsed;
        let mut samples = 0;
        self.elapsed += length;
        loop {
            samples += u64::from((from..self.elapsed).contains(&self.point));
            if self.elapsed < wanted {
                return samples;
            }
            from = Duration::ZERO;
            self.elapsed -= wanted;
            self.point = Duration::from_nanos(fastrand::u64(..nanos(wanted)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_keeps_the_total_and_favours_no_part_of_a_loop() {
        fastrand::seed(1);
        let mut thinner = Thinner::default();
        let kept: Vec<u64> = (0..10_000)
            .filter(|_| thinner.samples_in(Duration::from_nanos(100), Duration::from_micros(1)) == 1)
            .collect();
        let early = kept.iter().filter(|index| *index % 10 < 3).count();
        assert!(kept.len() == 1000 && (260..340).contains(&early), "{early} of {}", kept.len());
    }

    #[test]
    fn a_loop_of_the_wanted_period_gets_its_shares_and_its_total() {
        fastrand::seed(1);
        for (wanted, length) in [(10_101_010, 10_101_010), (10_101_010, 10_000_000), (1_000_000, 500_000)] {
            let period = nanos(out_of_step(Duration::from_nanos(wanted)));
            let (mut early, mut all) = (0, 0);
            for time in (period..2000 * wanted).step_by(period as usize) {
                let weight = samples_in(Duration::from_nanos(period), Duration::from_nanos(wanted));
                all += weight;
                early += if time % length < length * 3 / 4 { weight } else { 0 };
            }
            assert!((1970..2030).contains(&all) && (1450..1550).contains(&early), "{early} of {all}");
        }
    }
}
