//! The encodings of text that carries no mark of one. A byte order mark is left to encoding_rs_io.
//!
//! encoding_rs does not guess, and chardetng knows no UTF-16 and judges a whole file, so that one name that the kernel
//! has cut in mid-character would garble all the others.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE};

/// UTF-16 as `iconv -t UTF-16LE` saves it. Profiles are mostly ASCII, so every other byte is 0.
pub fn unmarked_utf16(head: &[u8]) -> Option<&'static Encoding> {
    if Encoding::for_bom(head).is_some() {
        return None;
    }
    let units = head[..head.len().min(128)].as_chunks::<2>().0;
    let are_most = |is_ascii: fn(&&[u8; 2]) -> bool| 4 * units.iter().filter(is_ascii).count() > 3 * units.len();
    if are_most(|unit| matches!(unit, [1..=255, 0])) {
        Some(UTF_16LE)
    } else if are_most(|unit| matches!(unit, [0, 1..=255])) {
        Some(UTF_16BE)
    } else {
        None
    }
}

/// UTF-8, with any other bytes as the Latin-1 that an older editor saves.
pub fn text(bytes: &[u8]) -> Cow<'_, str> {
    if let Ok(text) = std::str::from_utf8(bytes) {
        return text.into();
    }
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        text += chunk.valid();
        text += &encoding_rs::mem::decode_latin1(chunk.invalid());
    }
    text.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stray_byte_costs_no_other_character() {
        assert_eq!(text(b"gr\xfc\xdfe \xe6\x97\xa5\xe6"), "grüße 日æ");
    }

    #[test]
    fn only_utf16_is_taken_for_it() {
        let found = [&b"a\0;\0b\0"[..], b"\0a\0;\0b", b"a;b 1\n", b"\0\0\0\0", b""].map(unmarked_utf16);
        assert_eq!(found, [Some(UTF_16LE), Some(UTF_16BE), None, None, None]);
    }
}
