//! Interleaved rounds, and their medians and spreads as a Markdown table.

/// Runs each variant once in each round, prints a row for each, and returns the medians.
pub fn compare<V, const N: usize>(
    title: &str,
    columns: [&str; N],
    variants: &[(&str, V)],
    rounds: usize,
    mut measure: impl FnMut(&V) -> [f64; N],
) -> Vec<[f64; N]> {
    let mut results = vec![Vec::new(); variants.len()];
    for round in 0..rounds {
        for index in (0..variants.len()).map(|index| (index + round) % variants.len()) {
            results[index].push(measure(&variants[index].1));
        }
    }
    println!("\n| {title} | {} |\n|{}", columns.join(" | "), "---|".repeat(N + 1));
    let row = |((name, _), results): (&(&str, V), Vec<[f64; N]>)| {
        let sorted: [Vec<f64>; N] = std::array::from_fn(|column| {
            let mut values: Vec<f64> = results.iter().map(|result| result[column] + 0.0).collect();
            values.sort_by(f64::total_cmp);
            values
        });
        let median = |values: &Vec<f64>| (values[(rounds - 1) / 2] + values[rounds / 2]) / 2.0;
        let cell = |values: &Vec<f64>| {
            let digits = (2.0 - median(values).abs().max(0.01).log10().floor()).clamp(0.0, 3.0) as usize;
            format!("{:.digits$} ({:.digits$}–{:.digits$})", median(values), values[0], values[rounds - 1])
        };
        println!("| {name} | {} |", sorted.iter().map(cell).collect::<Vec<_>>().join(" | "));
        sorted.each_ref().map(median)
    };
    variants.iter().zip(results).map(row).collect()
}
