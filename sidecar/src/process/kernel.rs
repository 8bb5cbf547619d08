//! The running kernel: its release and its settings.

use std::fmt;

/// A number under `/proc/sys/kernel`.
pub fn kernel_setting(name: &str) -> Option<i64> {
    std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok()
}

/// 4 KB on x86-64, and 4, 16 or 64 KB on arm64.
pub fn page_size() -> u64 {
    // SAFETY: the call takes a number.
    unsafe { libc::getauxval(libc::AT_PAGESZ) }
}

/// As `uname -r` has it.
#[derive(Clone, Debug)]
pub struct Release(pub String);

impl Release {
    pub fn running() -> Self {
        Self(std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default().trim().into())
    }

    /// Distributions bring features to older kernels, so ask this only of one that has refused something.
    pub fn is_before(&self, [major, minor]: [u32; 2]) -> bool {
        let mut numbers = self.0.split(['.', '-']).map(|part| part.parse::<u32>().ok());
        numbers.next().flatten().zip(numbers.next().flatten()).is_some_and(|own| own < (major, minor))
    }
}

impl fmt::Display for Release {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Linux {}", self.0)
    }
}
