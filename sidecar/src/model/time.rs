//! The time of samples.

use std::fmt;
use std::ops::{Add, AddAssign, Sub};
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use nix::time::{ClockId, clock_gettime};

/// A moment of the kernel's own `CLOCK_MONOTONIC`, by which perf and BPF go in any time namespace. Times come from targets and files, so sums and
/// differences saturate.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(u64);

/// A length of time as perf and the agent count it.
pub const fn nanos(length: Duration) -> u64 {
    length.as_secs().saturating_mul(1_000_000_000).saturating_add(length.subsec_nanos() as u64)
}

/// Nanoseconds by which a process's monotonic clock is ahead of the kernel's, from its `timens_offsets`.
pub fn clock_offset(offsets: &str) -> i64 {
    let mut numbers = offsets.lines().next().unwrap_or_default().split_whitespace().skip(1).flat_map(str::parse::<i64>);
    numbers.next().unwrap_or(0).saturating_mul(1_000_000_000).saturating_add(numbers.next().unwrap_or(0))
}

impl Timestamp {
    pub const BOOT: Self = Self(0);
    pub const NEVER: Self = Self(u64::MAX);

    pub fn now() -> Self {
        static OWN_OFFSET: LazyLock<i64> =
            LazyLock::new(|| clock_offset(&std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default()));
        let own = clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(0, |time| nanos(time.into()));
        Self(own.wrapping_add_signed(OWN_OFFSET.wrapping_neg()))
    }

    pub const fn from_nanos(since_boot: u64) -> Self {
        Self(since_boot)
    }

    pub const fn nanos(self) -> u64 {
        self.0
    }

    pub fn elapsed(self) -> Duration {
        Self::now() - self
    }

    pub fn has_come(self) -> bool {
        Self::now() >= self
    }
}

impl fmt::Debug for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Duration::from_nanos(self.0).fmt(f)
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, length: Duration) -> Self {
        Self(self.0.saturating_add(nanos(length)))
    }
}

impl AddAssign<Duration> for Timestamp {
    fn add_assign(&mut self, length: Duration) {
        *self = *self + length;
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;

    fn sub(self, length: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(length)))
    }
}

impl Sub for Timestamp {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// Tells the present time. Tests bring their own.
pub trait Clock {
    fn now(&self) -> Timestamp;
    fn date(&self) -> SystemTime;
}

pub struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    fn date(&self) -> SystemTime {
        SystemTime::now()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_time_overflows() {
        assert_eq!(Timestamp::from_nanos(5) + Duration::MAX, Timestamp::NEVER);
        assert_eq!(Timestamp::from_nanos(5) - Duration::from_secs(1), Timestamp::BOOT);
        assert_eq!(Timestamp::BOOT - Timestamp::NEVER, Duration::ZERO);
    }
}
