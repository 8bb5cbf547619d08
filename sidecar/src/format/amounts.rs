//! Weights in the units that people read.

use crate::core::profile::Metric;

/// With one decimal, in the last of the units of which it is at least one.
fn scaled(amount: f64, units: &[(&str, f64)]) -> String {
    let (unit, size) = units.iter().rfind(|(_, size)| amount >= *size).unwrap_or(&units[0]);
    let decimals = usize::from(*size != units[0].1);
    format!("{:.decimals$} {unit}", amount / size)
}

pub fn time(microseconds: f64) -> String {
    scaled(microseconds, &[("µs", 1.0), ("ms", 1e3), ("s", 1e6)])
}

/// `None` for what is counted.
fn with_unit(weight: u64, metric: &Metric) -> Option<String> {
    const KB: f64 = 1024.0;
    if metric.unit == "bytes" {
        return Some(scaled(weight as f64, &[("B", 1.0), ("KB", KB), ("MB", KB * KB), ("GB", KB * KB * KB)]));
    }
    Some(time(weight as f64 * 1e6 / metric.units_in_a_second()? as f64))
}

/// For a table.
pub fn short(weight: u64, metric: &Metric) -> String {
    with_unit(weight, metric).unwrap_or_else(|| weight.to_string())
}

/// For a sentence.
pub fn long(weight: u64, metric: &Metric) -> String {
    with_unit(weight, metric).unwrap_or_else(|| format!("{weight} {}", metric.noun()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_and_sizes_are_scaled_and_counts_are_not() {
        let of = |weight, unit| long(weight, &Metric::new("cpu", unit));
        assert_eq!([of(107_654_449, "microseconds"), of(999, "microseconds")], ["107.7 s", "999 µs"]);
        assert_eq!([of(2_500_000, "nanoseconds"), of(3 << 19, "bytes")], ["2.5 ms", "1.5 MB"]);
        assert_eq!(of(12_345, "count"), "12345 samples");
    }
}
