//! Kotlin numbers the lines of inlined functions on from the end of the file, and tells their true places in a source
//! map (JSR 45).
//!
//! ```text
//! SMAP                 *F                   *L
//! Shop.kt              + 1 Shop.kt          1#1,10:1
//! Kotlin               ShopKt               LINE[#FILE][,COUNT]:FIRST_NUMBER[,NUMBERS_FOR_EACH]
//! *S Kotlin            ...                  *E, or the next *S
//! ```

use serde::{Deserialize, Serialize};

/// What a map starts with. Kotlin 1.8 and later leave it in the constant pool, which the VM keeps.
pub const MAGIC: &str = "SMAP\n";
/// Stands for code that the compiler has made up.
const NO_FILE: &str = "fake.kt";

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InlinedLine {
    /// As the line number table has it.
    pub number: u16,
    pub file: String,
    /// 0 if it has none.
    pub line: u32,
}

/// `12` or `12,3`, where the second is 1 by default.
fn with_count(text: &str) -> Option<(&str, u32)> {
    match text.split_once(',') {
        Some((first, count)) => Some((first, count.parse().ok()?)),
        None => Some((text, 1)),
    }
}

fn true_place(map: &str, number: u32) -> Option<(&str, u32)> {
    let (_, stratum) = map.split_once("\n*F\n")?;
    let (files, lines) = stratum.split_once("\n*L\n")?;
    let mut file = "";
    for entry in lines.lines().take_while(|entry| !entry.starts_with('*')) {
        let (input, output) = entry.split_once(':')?;
        let ((input, count), (first, step)) = (with_count(input)?, with_count(output)?);
        let (line, own_file) = input.split_once('#').unwrap_or((input, file));
        file = own_file;
        if let Some(index) = number.checked_sub(first.parse().ok()?).map(|beyond| beyond / step.max(1))
            && index < count
        {
            let name =
                files.lines().find_map(|entry| entry.trim_start_matches("+ ").strip_prefix(file)?.strip_prefix(' '))?;
            return Some((name, line.parse::<u32>().ok()?.checked_add(index)?));
        }
    }
    None
}

/// Those numbers of a method's line number table that are not lines of `own_file`.
pub fn inlined_lines(map: &str, own_file: &str, table: &[(u16, u16)]) -> Vec<InlinedLine> {
    let mut inlined: Vec<InlinedLine> = Vec::new();
    for &(_, number) in table {
        if inlined.iter().all(|known| known.number != number)
            && let Some((file, line)) = true_place(map, number.into())
            && (file, line) != (own_file, number.into())
        {
            let (file, line) = if file == NO_FILE { (own_file, 0) } else { (file, line) };
            inlined.push(InlinedLine { number, file: file.into(), line });
        }
    }
    inlined
}

#[cfg(test)]
mod tests {
    #[test]
    fn numbers_past_the_end_of_the_file_are_the_inlined_function_s_lines() {
        let map = "SMAP\nShop.kt\nKotlin\n*S Kotlin\n*F\n+ 1 Shop.kt\nShopKt\n+ 2 Sums.kt\nSumsKt\n+ 3 fake.kt\nFakeKt\n\
                   *L\n1#1,10:1\n3#1,2:11\n40#2,3:13\n70:16,2\n1#3:18\n*S KotlinDebug\n*F\n+ 1 Shop.kt\nShopKt\n*L\n8#1:19\n*E\n";
        let table = [7, 12, 12, 15, 17, 18, 19].map(|number| (0, number));
        let inlined = super::inlined_lines(map, "Shop.kt", &table);
        let found: Vec<_> = inlined.iter().map(|place| (place.number, &*place.file, place.line)).collect();
        assert_eq!(found, [(12, "Shop.kt", 4), (15, "Sums.kt", 42), (17, "Sums.kt", 70), (18, "Shop.kt", 0)]);
        assert_eq!(super::inlined_lines(&map[..60], "Shop.kt", &table), []);
    }
}
