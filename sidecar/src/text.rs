//! The target's text is untrusted: it must stay text on a terminal.

use std::borrow::Cow;

/// Whether a character could break a line, move the cursor or reorder what is shown.
pub fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unprintable) {
        return text.into();
    }
    text.chars().map(|c| if is_unprintable(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// The few names that are a slip away from `wanted`, or that hold it, best first. A name's last part counts as the name.
pub fn nearest<'a>(wanted: &str, names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    const MAX_SHOWN: usize = 5;
    let wanted = wanted.to_lowercase();
    let most_slips = 1 + wanted.len() / 6;
    let distance = |name: &str| {
        let name = name.to_lowercase();
        let parts = [&name, name.rsplit([':', '.']).next()?];
        let alike = parts.into_iter().filter(|part| part.len().abs_diff(wanted.len()) <= most_slips);
        let slips = alike.map(|part| strsim::damerau_levenshtein(&wanted, part)).min();
        let holds = || (wanted.len() > 3 && name.contains(&wanted)).then_some(most_slips + name.len());
        slips.filter(|slips| *slips <= most_slips).or_else(holds)
    };
    let mut near: Vec<(usize, usize, &str)> =
        names.filter_map(|name| Some((distance(name)?, name.len(), name))).collect();
    near.sort_unstable();
    near.dedup();
    near.into_iter().take(MAX_SHOWN).map(|(.., name)| name).collect()
}
