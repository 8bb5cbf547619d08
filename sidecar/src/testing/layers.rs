//! The rules of the architecture, checked on the sources.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use regex::Regex;

fn source_dir() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// As lib.rs lists them.
fn stages() -> Vec<String> {
    let lib = std::fs::read_to_string(source_dir().join("lib.rs")).unwrap();
    let names = Regex::new(r"(?m)^    pub mod (\w+);").unwrap();
    let stages: Vec<String> = names.captures_iter(&lib).map(|found| found[1].to_owned()).collect();
    assert!(stages.len() > 10);
    stages
}

struct Source {
    path: PathBuf,
    /// Such as `["source", "pump", "queue"]`.
    module: Vec<String>,
    text: String,
}

fn collect(dir: &Path, sources: &mut Vec<Source>) {
    for path in dir.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            collect(&path, sources);
        } else if path.extension().is_some_and(|end| end == "rs") {
            let text = std::fs::read_to_string(&path).unwrap();
            let path = path.strip_prefix(source_dir()).unwrap().to_owned();
            let mut module: Vec<_> = path.with_extension("").iter().map(|part| part.display().to_string()).collect();
            module.pop_if(|last| last == "mod");
            sources.push(Source { path, module, text });
        }
    }
}

fn core_sources() -> Vec<Source> {
    let (mut sources, stages) = (Vec::new(), stages());
    collect(&source_dir(), &mut sources);
    sources.retain(|source| stages.contains(&source.module[0]));
    sources
}

#[test]
fn no_stage_imports_a_later_one_or_a_released_path() {
    let stages = stages();
    let position = |name: &str| stages.iter().position(|stage| stage == name);
    let paths = Regex::new(r"\bcrate::(core::)?(\w+|\{)").unwrap();
    for source in core_sources() {
        for found in paths.captures_iter(&source.text).filter(|found| &found[0] != "crate::seeded") {
            let imported = found.get(1).and(position(&found[2]));
            assert!(imported.is_some() && imported <= position(&source.module[0]), "{:?}: {}", source.path, &found[0]);
        }
        let way_out = "super::".repeat(source.module.len());
        let code = source.text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        assert!(!code.contains(&way_out), "{:?} leaves its stage by `super`", source.path);
    }
}

/// The modules beside its own that a file imports, by their paths or through what their parent re-exports.
fn imported_siblings(source: &Source, parent: &Source) -> BTreeSet<String> {
    let code = source.text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let path = format!(r"(?:super|crate::core::{})::(\w+|\{{[^;]*\}})", parent.module.join("::"));
    let words = Regex::new(r"\w+").unwrap();
    let mut names = BTreeSet::new();
    for found in Regex::new(&path).unwrap().captures_iter(code) {
        names.extend(words.find_iter(&found[1]).map(|word| word.as_str().to_owned()));
    }
    for export in Regex::new(r"use (?:self::)?(\w+)::([^;]*);").unwrap().captures_iter(&parent.text) {
        if words.find_iter(&export[2]).any(|word| names.contains(word.as_str())) {
            names.insert(export[1].to_owned());
        }
    }
    names
}

#[test]
fn no_two_modules_of_a_stage_import_each_other() {
    let sources = core_sources();
    let mut mutual = Vec::new();
    for parent in &sources {
        let children = sources.iter().filter(|child| child.module.split_last().unwrap().1 == parent.module);
        let imports: BTreeMap<_, _> =
            children.map(|child| (child.module.last().unwrap(), imported_siblings(child, parent))).collect();
        for (name, others) in &imports {
            let imports_back = |other: &&String| imports.get(other).is_some_and(|theirs| theirs.contains(*name));
            for other in others.iter().filter(|other| other > name).filter(imports_back) {
                mutual.push(format!("{}::{{{name}, {other}}}", parent.module.join("::")));
            }
        }
    }
    assert_eq!(mutual, [""; 0]);
}

#[test]
fn only_runtime_knows_the_runtimes_and_only_arch_the_processor() {
    let code = Regex::new(r"(?i)hotspot|\bv8\b|stackweave_node|stackweave_wire::[^a]").unwrap();
    let names = Regex::new(r"\b(Java\w*|JVM\w*|JDK|Node|Python|Go)\b|jvm|asgct").unwrap();
    let processor = Regex::new("x86_64|iced_x86|aarch64").unwrap();
    // The output formats tell some kinds of frames apart, and so have their names.
    let has_kinds =
        |path: &Path| ["format", "model/frame.rs", "profile/view.rs"].iter().any(|own| path.starts_with(own));
    for Source { path, module, text } in core_sources() {
        let first = |pattern: &Regex| pattern.find(&text).map(|found| found.as_str());
        if !["runtime", "cli"].contains(&module[0].as_str()) {
            assert_eq!(first(&code), None, "{path:?}");
            assert!(has_kinds(&path) || first(&names).is_none(), "{path:?}: {:?}", first(&names));
        }
        assert!(["arch", "runtime"].contains(&module[0].as_str()) || first(&processor).is_none(), "{path:?}");
    }
}
