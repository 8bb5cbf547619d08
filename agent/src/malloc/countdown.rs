//! Which calls are sampled. Each byte has the same chance, whatever came before it, so the weights have no bias.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use stackweave_wire::malloc::Settings;

use crate::arch::thread_pointer;

const COUNTDOWN_BITS: u32 = 12;
/// Hooks that have no session look for one after so many bytes.
const IDLE_BYTES: u64 = 1 << 20;
/// A thread's samples take a hundredth of its time at most, and each counts as at least so many nanoseconds.
const SHARE_OF_TIME: u64 = 100;
const LEAST_CHARGE: u64 = 500_000;
/// A sample that seems dearer was preempted.
const GREATEST_CHARGE: u64 = 20_000_000;
/// A thread may take the samples of so many nanoseconds at once.
const BURST: u64 = 200_000_000;
const QUIET: u64 = 1_000_000_000;
pub const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// A thread's. It is found by a hash, since a thread-local of a library that `dlopen` has loaded may allocate. Two
/// threads that share one only disturb each other's draws.
#[derive(Default)]
#[repr(align(64))]
pub struct Countdown {
    bytes_left: AtomicU64,
    /// The mean with which `bytes_left` was drawn.
    interval: AtomicU64,
    /// The session for which it was.
    epoch: AtomicU64,
    random: AtomicU64,
    /// Its samples have used up their share of the time until then.
    paid_until: AtomicU64,
}

static COUNTDOWNS: [Countdown; 1 << COUNTDOWN_BITS] = [const {
    Countdown {
        bytes_left: AtomicU64::new(0),
        interval: AtomicU64::new(0),
        epoch: AtomicU64::new(0),
        random: AtomicU64::new(0),
        paid_until: AtomicU64::new(0),
    }
}; _];

/// Makes each thread's next call look at the session.
pub fn run_all_out() {
    for countdown in COUNTDOWNS.iter().filter(|countdown| countdown.bytes_left.load(Relaxed) != 0) {
        countdown.run_out();
    }
}

impl Countdown {
    #[inline(always)]
    pub fn own() -> &'static Self {
        let index = thread_pointer().wrapping_mul(GOLDEN_RATIO) >> (64 - COUNTDOWN_BITS);
        // SAFETY: the index has only so many bits.
        unsafe { COUNTDOWNS.get_unchecked(index as usize) }
    }

    /// Tells whether a call of this size is not to be sampled.
    #[inline(always)]
    pub fn passes(&self, size: u64) -> bool {
        let (left, has_run_out) = self.bytes_left.load(Relaxed).overflowing_sub(size);
        if !has_run_out {
            self.bytes_left.store(left, Relaxed);
        }
        !has_run_out
    }

    pub fn run_out(&self) {
        self.bytes_left.store(0, Relaxed);
    }

    pub fn idle(&self) {
        self.bytes_left.store(IDLE_BYTES, Relaxed);
    }

    /// By SplitMix64, from an exponential distribution.
    fn draw(&self, interval: u64) {
        let mut bits = self.random.load(Relaxed).wrapping_add(GOLDEN_RATIO);
        self.random.store(bits, Relaxed);
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        let uniform = ((bits >> 11) + 1) as f64 / (1u64 << 53) as f64;
        self.interval.store(interval, Relaxed);
        self.bytes_left.store((-uniform.ln() * interval as f64) as u64, Relaxed);
    }

    /// For a call that has not passed: the bytes that it stands for. `None` if it is the thread's first of the
    /// session, and passes after all. [`Self::rewind`] must follow any other.
    pub fn weigh(&self, size: u64, epoch: u64, seed: u64, settings: &Settings) -> Option<u64> {
        if self.epoch.swap(epoch, Relaxed) != epoch {
            self.random.store(epoch ^ seed.rotate_left(32), Relaxed);
            self.paid_until.store(0, Relaxed);
            self.draw(settings.interval);
            if self.passes(size) {
                return None;
            }
        }
        Some(crate::allocations::weight(size, self.interval.load(Relaxed) as u32))
    }

    /// Draws the next sample, after one that has lasted from `start` to `now`. Returns its interval.
    pub fn rewind(&self, [start, now]: [u64; 2], is_ring_filling: bool, settings: &Settings) -> u64 {
        let charge = now.saturating_sub(start).saturating_mul(SHARE_OF_TIME).clamp(LEAST_CHARGE, GREATEST_CHARGE);
        let (interval, paid_until) = (self.interval.load(Relaxed), self.paid_until.load(Relaxed));
        let (interval, credit) = match now.saturating_sub(paid_until) {
            credit if credit < charge || is_ring_filling => (interval.saturating_mul(2), 8 * charge),
            QUIET.. => (0, BURST),
            BURST.. => (interval / 2, BURST / 2),
            credit => (interval, credit - charge),
        };
        let interval = interval.min(settings.longest_interval).max(settings.interval);
        self.paid_until.store(now.saturating_sub(credit), Relaxed);
        self.draw(interval);
        interval
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SETTINGS: Settings = Settings { interval: 64 << 10, longest_interval: 256 << 20, follows_frees: 0 };

    /// Calls of these sizes by turns, so many nanoseconds apart. Returns each size's estimated share of its truth,
    /// and the samples a second.
    fn simulate(sizes: [u64; 2], gap: u64, calls: u64) -> ([f64; 2], u64) {
        let (countdown, mut weights, mut samples) = (Countdown::default(), [0; 2], 0);
        for call in 0..calls {
            for (size, sum) in sizes.iter().zip(&mut weights) {
                if countdown.passes(*size) {
                    continue;
                }
                let Some(weight) = countdown.weigh(*size, 1, 0, &SETTINGS) else { continue };
                *sum += weight;
                samples += 1;
                countdown.rewind([QUIET + call * gap; 2], false, &SETTINGS);
            }
        }
        let ([first, second], [small, large]) = (weights, sizes.map(|size| size * calls));
        ([first as f64 / small as f64, second as f64 / large as f64], samples * QUIET / (calls * gap))
    }

    #[test]
    fn small_and_large_calls_get_their_bytes_and_a_flood_no_more_samples() {
        for (sizes, gap) in [([1000, 100_000], 1_000_000), ([3000, 9000], 1000)] {
            let (shares, per_second) = simulate(sizes, gap, 5_000_000);
            assert!(shares.iter().all(|share| (0.9..1.1).contains(share)), "{shares:?}");
            assert!(per_second < 2300, "{per_second}");
        }
    }
}
