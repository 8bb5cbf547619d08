//! Interleaved rounds, and their medians and spreads as a Markdown table.

pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    quartiles(values)[1]
}

fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<f64> = values.map(|value| value + 0.0).collect();
    values.sort_by(f64::total_cmp);
    [0.25, 0.5, 0.75].map(|share| {
        let at = share * (values.len() - 1) as f64;
        values[at as usize] * (1.0 - at.fract()) + values[at.ceil() as usize] * at.fract()
    })
}

/// The median, and the range of the middle half.
pub fn cell(values: impl Iterator<Item = f64>) -> String {
    let [low, middle, high] = quartiles(values);
    let digits = (2.0 - middle.abs().max(0.01).log10().floor()).clamp(0.0, 3.0) as usize;
    format!("{middle:.digits$} ({low:.digits$} to {high:.digits$})")
}

/// Runs each variant once in each round, and returns each one's rounds.
pub fn take_turns<V, const N: usize>(
    variants: &[(&str, V)],
    rounds: usize,
    mut measure: impl FnMut(&V) -> [f64; N],
) -> Vec<Vec<[f64; N]>> {
    let mut results = vec![Vec::new(); variants.len()];
    for round in 0..rounds {
        for index in (0..variants.len()).map(|index| (index + round) % variants.len()) {
            results[index].push(measure(&variants[index].1));
        }
    }
    results
}

/// Prints a row for each variant.
pub fn print_rounds<V, const N: usize>(
    title: &str,
    columns: [&str; N],
    variants: &[(&str, V)],
    results: &[Vec<[f64; N]>],
) {
    println!("\n| {title} | {} |\n|{}", columns.join(" | "), "---|".repeat(N + 1));
    for ((name, _), rounds) in variants.iter().zip(results) {
        let cells: [String; N] = std::array::from_fn(|column| cell(rounds.iter().map(|round| round[column])));
        println!("| {name} | {} |", cells.join(" | "));
    }
}

/// [`take_turns`], and then [`print_rounds`].
pub fn interleave<V, const N: usize>(
    title: &str,
    columns: [&str; N],
    variants: &[(&str, V)],
    rounds: usize,
    measure: impl FnMut(&V) -> [f64; N],
) -> Vec<Vec<[f64; N]>> {
    let results = take_turns(variants, rounds, measure);
    print_rounds(title, columns, variants, &results);
    results
}

/// As [`interleave`], but returns the medians.
pub fn compare<V, const N: usize>(
    title: &str,
    columns: [&str; N],
    variants: &[(&str, V)],
    rounds: usize,
    measure: impl FnMut(&V) -> [f64; N],
) -> Vec<[f64; N]> {
    let medians =
        |rounds: Vec<[f64; N]>| std::array::from_fn(|column| median(rounds.iter().map(|round| round[column])));
    interleave(title, columns, variants, rounds, measure).into_iter().map(medians).collect()
}
