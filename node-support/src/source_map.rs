//! From a function in generated code to its name, file and line in the source.

use std::io;
use std::path::{Component, Path, PathBuf};

use rustc_hash::FxHashMap;
use sourcemap::{DecodedMap, RawToken, SourceMap};
use stackweave_limits::{Budget, Lease};

use crate::script::FunctionMarks;
use crate::{Function, line_starts};

/// Reads a file as the target sees it, within some limit of size.
pub type Open<'a> = &'a dyn Fn(&Path) -> io::Result<Vec<u8>>;

const MARK: &str = "sourceMappingURL=";
/// How far before its parameters a function's name may stand, as in `name = async function* (`.
const NAME_REACH: usize = 24;
const CLASS_REACH: usize = 1 << 16;
const MAX_FILES: usize = 1 << 14;
/// For the maps of all processes together.
const MAX_MEMORY: usize = 512 << 20;

static MEMORY: Budget = Budget::new(MAX_MEMORY as u64);

fn lease(bytes: usize) -> Result<Lease, String> {
    MEMORY.take(bytes as u64).ok_or_else(|| format!("all source maps together may take {} MB", MEMORY.megabytes()))
}

/// What a map can come to once it is decoded. Each comma or semicolon may start a token.
fn decoded_size(json: &[u8]) -> usize {
    let tokens = json.iter().filter(|byte| matches!(byte, b',' | b';')).count();
    json.len() + tokens * size_of::<RawToken>()
}

struct Generated {
    map: SourceMap,
    /// What the map's paths are relative to.
    dir: PathBuf,
    text: Vec<u16>,
    line_starts: Vec<u32>,
    functions: FunctionMarks,
    _memory: Lease,
}

#[derive(Default)]
pub struct SourceMaps {
    files: FxHashMap<String, Option<Generated>>,
    /// Each generated file whose map could not be used, with why.
    pub failures: Vec<(String, String)>,
}

fn path_of(url: &str) -> PathBuf {
    let decoded = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    url.strip_prefix("file://").map_or_else(|| url.into(), decoded).into()
}

fn normalised(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        if part != Component::ParentDir || !plain.pop() {
            plain.push(part);
        }
    }
    plain
}

/// The address in a line that ends in the comment which names a map. One that has a quote after it stands in a string.
fn map_address(line: &str) -> Option<&str> {
    let (front, rest) = line.trim_end().rsplit_once(MARK)?;
    let is_comment = ["//# ", "//@ ", "/*# ", "/*@ "].iter().any(|start| front.ends_with(start));
    let address = rest.trim_end_matches("*/").trim_end();
    let is_address = !address.is_empty() && !address.contains(['"', '\'', '`', ' ']) && !address.contains("${");
    (is_comment && is_address).then_some(address)
}

/// Only other comments may follow the one that names a map.
fn last_map_address(text: &str) -> Option<&str> {
    for line in text.lines().rev().map(str::trim).filter(|line| !line.is_empty()) {
        if map_address(line).is_some() || !line.starts_with("//") && !line.starts_with("/*") {
            return map_address(line);
        }
    }
    None
}

/// Whether a script's last two lines may hold its source map.
pub(crate) fn inline_map_comment(text: &[u16]) -> bool {
    let start: Vec<u16> = MARK.encode_utf16().chain("data:".encode_utf16()).collect();
    let last_lines = text.rsplit(|unit| *unit == u16::from(b'\n')).filter(|line| !line.is_empty()).take(2);
    last_lines.into_iter().any(|line| line.windows(start.len()).any(|window| window == start))
}

fn load(path: &Path, open: Open<'_>) -> Result<Option<Generated>, String> {
    match open(path) {
        Ok(bytes) => decode(path, &String::from_utf8_lossy(&bytes), open),
        Err(_) => Ok(None),
    }
}

fn decode(path: &Path, text: &str, open: Open<'_>) -> Result<Option<Generated>, String> {
    let url = last_map_address(text);
    let dir = path.parent().unwrap_or(path);
    let (decoded, dir, decoding) = match url.and_then(|url| url.strip_prefix("data:")) {
        Some(data) => {
            let payload = data.split_once("base64,").map_or("", |(_, payload)| payload);
            // A token takes at least three characters of base64.
            let memory = lease(payload.len() / 3 * size_of::<RawToken>())?;
            (sourcemap::decode_data_url(&format!("data:application/json;base64,{payload}")), dir.to_owned(), memory)
        }
        None => {
            let beside = || format!("{}.map", path.display()).into();
            let place: PathBuf = url
                .map_or_else(beside, |url| dir.join(path_of(&format!("file://{}", url.trim_start_matches("file://")))));
            let map = match open(&place) {
                Err(_) if url.is_none() => return Ok(None),
                map => map.map_err(|error| format!("{}: {error}", place.display()))?,
            };
            let memory = lease(decoded_size(&map))?;
            (
                sourcemap::decode_slice(map.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&map)),
                place.parent().unwrap_or(dir).to_owned(),
                memory,
            )
        }
    };
    let mut map = match decoded.map_err(|error| error.to_string())? {
        DecodedMap::Regular(map) => map,
        DecodedMap::Index(index) => index.flatten().map_err(|error| error.to_string())?,
        DecodedMap::Hermes(_) => return Err("it is a map for Hermes".into()),
    };
    (0..map.get_source_count()).for_each(|source| map.set_source_contents(source, None));
    let code = text.rsplit_once(MARK).filter(|_| url.is_some()).map_or(text, |(code, _)| code);
    drop(decoding);
    let names: usize = map.names().chain(map.sources()).map(|name| name.len() + 32).sum();
    let lines = code.bytes().filter(|byte| *byte == b'\n').count();
    let tokens = map.get_token_count() as usize * size_of::<RawToken>();
    let text: Vec<u16> = code.encode_utf16().collect();
    let functions = FunctionMarks::new(&text);
    let memory = lease(tokens + names + 2 * code.len() + 4 * lines + functions.size())?;
    Ok(Some(Generated { map, dir, line_starts: line_starts(&text), functions, text, _memory: memory }))
}

impl Generated {
    /// A line and a column, both from 0.
    fn place(&self, offset: u32) -> (u32, u32) {
        let line = self.line_starts.partition_point(|start| *start <= offset) - 1;
        (line as u32, offset - self.line_starts[line])
    }

    fn offset(&self, function: &Function) -> Option<u32> {
        self.line_starts.get(function.line.checked_sub(1)? as usize)?.checked_add(function.column.checked_sub(1)?)
    }

    fn follows_another(&self, function: &Function) -> Option<bool> {
        let source_line = |offset| {
            let (line, column) = self.place(offset);
            self.map.lookup_token(line, column).map(|token| (token.get_src_id(), token.get_src_line()))
        };
        let own = self.offset(function)?;
        Some(source_line(self.functions.before(own)?)? == source_line(own)?)
    }

    /// The source's name for the identifier at an offset.
    fn name_at(&self, offset: usize) -> Option<&str> {
        let place = self.place(offset as u32);
        self.map.lookup_token(place.0, place.1).filter(|token| token.get_dst() == place)?.get_name()
    }

    fn name(&self, function: &Function) -> Option<&str> {
        let units = |text: &str| text.encode_utf16().collect::<Vec<u16>>();
        let before = self.text.get(..self.offset(function)? as usize)?;
        let name = units(function.name.rsplit(['.', ' ']).next().filter(|name| !name.is_empty())?);
        let is_letter = |at: usize| {
            self.text.get(at).is_some_and(|unit| {
                *unit > 127 || matches!(*unit as u8, b'$' | b'_' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z')
            })
        };
        let is_word = |at: &usize| {
            before[*at..].starts_with(&name) && !is_letter(at.wrapping_sub(1)) && !is_letter(at + name.len())
        };
        let back = |reach: usize| (before.len().saturating_sub(reach + name.len())..before.len()).rev().filter(is_word);
        // A constructor goes by the name of its class.
        let declares = |at: &usize| {
            let after = String::from_utf16_lossy(&before[at + name.len()..before.len().min(at + name.len() + 9)]);
            before[..*at].ends_with(&units("class ")) || after.replace(' ', "").starts_with("=class")
        };
        let is_constructor = before.ends_with(&units("constructor"));
        self.name_at(if is_constructor { back(CLASS_REACH).find(declares) } else { back(NAME_REACH).next() }?)
    }

    fn original(&self, function: &Function) -> Option<Function> {
        let line = function.line.checked_sub(1)?;
        let token = self
            .map
            .lookup_token(line, function.column.checked_sub(1)?)
            .filter(|token| token.get_dst_line() == line)?;
        let source = token.get_source()?;
        let is_url = source.contains("://") && !source.starts_with("file://");
        let file = if is_url {
            source.into()
        } else {
            normalised(&self.dir.join(path_of(source))).to_string_lossy().into_owned()
        };
        let name = self.name(function).unwrap_or(&function.name).to_owned();
        Some(Function {
            name,
            file,
            line: token.get_src_line().saturating_add(1),
            column: token.get_src_col().saturating_add(1),
        })
    }
}

impl SourceMaps {
    fn keep(&mut self, file: &str, loaded: Result<Option<Generated>, String>) {
        let loaded = loaded.unwrap_or_else(|reason| {
            self.failures.push((file.into(), reason));
            None
        });
        self.files.insert(file.into(), loaded);
    }

    /// Takes the text that V8 runs for a file, in place of what the disk has. A loader may have transpiled it.
    pub fn set_text(&mut self, file: &str, text: &str, open: Open<'_>) {
        let path = path_of(file);
        if path.is_absolute() && self.files.len() < MAX_FILES {
            // The old one gives its memory back first.
            self.files.remove(file);
            self.keep(file, decode(&path, text, open));
        }
    }

    /// `None` if the function's file has no map, or the map does not cover it.
    pub fn original(&mut self, function: &Function, open: Open<'_>) -> Option<Function> {
        let path = Some(path_of(&function.file)).filter(|path| path.is_absolute())?;
        if !self.files.contains_key(&function.file) && self.files.len() < MAX_FILES {
            self.keep(&function.file, load(&path, open));
        }
        self.files.get(&function.file)?.as_ref()?.original(function)
    }

    /// Whether another function starts earlier on the line of the source that [`Self::original`] has given for this one.
    pub fn follows_another(&self, function: &Function) -> bool {
        let generated = self.files.get(&function.file).and_then(Option::as_ref);
        generated.and_then(|generated| generated.follows_another(function)) == Some(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn original(map: &'static str, maps: &mut SourceMaps) -> Option<String> {
        let open = |path: &Path| match path.to_str().unwrap() {
            "/app/dist/a.js" => Ok(b"function a(b){}\r\n//# sourceMappingURL=a.js.map\r\n".to_vec()),
            _ => Ok(map.into()),
        };
        let function = Function { name: "a".into(), file: "file:///app/dist/a.js".into(), line: 1, column: 11 };
        maps.original(&function, &open).map(|function| function.label())
    }

    #[test]
    fn a_minified_name_is_found_before_the_parameters() {
        let map =
            "\u{feff}{\"version\":3,\"sources\":[\"../src/a.ts\"],\"names\":[\"price\"],\"mappings\":\"AAIA,SAASA\"}";
        assert_eq!(original(map, &mut SourceMaps::default()).unwrap(), "price /app/src/a.ts:5");
    }

    #[test]
    fn a_map_past_the_total_is_refused_with_the_limit() {
        let (mut maps, map) = (SourceMaps::default(), ",".repeat(MAX_MEMORY / size_of::<RawToken>()));
        assert_eq!(original(map.leak(), &mut maps), None);
        assert!(maps.failures[0].1.contains("together may take 512 MB"));
    }

    #[test]
    fn only_a_last_comment_names_a_map() {
        for (text, address) in [
            ("f()\n//# sourceMappingURL=a.map\r\n//# debugId=1\n\n", Some("a.map")),
            ("f();/*# sourceMappingURL=a.map */", Some("a.map")),
            ("out += '\\n//# sourceMappingURL=' + name;", None),
            ("out(`\n//# sourceMappingURL=${name}`)", None),
            ("const s = `\n//# sourceMappingURL=a.map\n`;", None),
            ("x = \"//# sourceMappingURL=a.map\"", None),
        ] {
            assert_eq!(last_map_address(text), address, "{text}");
        }
    }

    #[test]
    fn a_broken_map_is_reported_once() {
        let mut maps = SourceMaps::default();
        assert_eq!([original("{", &mut maps), original("{", &mut maps)], [None, None]);
        assert_eq!(maps.failures.len(), 1);
    }
}
