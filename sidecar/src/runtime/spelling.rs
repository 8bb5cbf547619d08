//! The runtimes' names as other tools' files have them, in both directions.

use std::path::Path;

pub use stackweave_node::Function as ScriptFunction;

pub use super::hotspot::names::text as java_text;
use super::hotspot::names::{self as java, PRIMITIVES};
pub use super::hotspot::virtual_threads::ROOT as UNMOUNTED_ROOT;
use super::v8::names as script;
use super::v8::sources::Sources;
use crate::core::advice::Advice;
use crate::core::model::{Frame, Kind, Tier};
use crate::core::process::Root;

/// From `java/util/Map$Entry`. JFR gives a hidden class both an address and a hash.
pub fn java_class(internal: &str) -> String {
    java::class(&java::class(internal))
}

/// From `[B` or `java/lang/String`.
pub fn java_type(internal: &str) -> String {
    if internal.starts_with('[') { java::descriptor(internal) } else { java_class(internal) }
}

fn descriptor(name: &str) -> String {
    let element = name.trim_end_matches("[]");
    let letter = PRIMITIVES.iter().find(|(own, _)| *own == element).map(|(_, letter)| (*letter).to_owned());
    "[".repeat((name.len() - element.len()) / 2) + &letter.unwrap_or_else(|| format!("L{};", element.replace('.', "/")))
}

/// The inverse of [`java_type`].
pub fn java_internal_type(name: &str) -> String {
    if name.ends_with("[]") { descriptor(name) } else { name.replace('.', "/") }
}

/// As a class file has it. A frame does not tell its result, so that is `void`.
pub struct JavaMethod {
    pub class: String,
    pub name: String,
    pub descriptor: String,
}

impl JavaMethod {
    pub fn of(frame: &Frame) -> Option<Self> {
        let (method, parameters) =
            frame.name.strip_suffix(')').and_then(|name| name.split_once('(')).unwrap_or((&frame.name, ""));
        let (class, name) =
            method.rsplit_once('.').filter(|_| frame.kind == Kind::Java && !method.contains([' ', '[']))?;
        let types: String =
            parameters.split(',').map(str::trim).filter(|name| !name.is_empty()).map(descriptor).collect();
        Some(Self { class: class.replace('.', "/"), name: name.into(), descriptor: format!("({types})V") })
    }
}

/// The function that a JavaScript frame's name stands for, with no column.
pub fn script_function(frame: &Frame) -> Option<ScriptFunction> {
    let (front, line) = frame.name.rsplit_once(':').filter(|_| frame.kind == Kind::JavaScript)?;
    // Both a name and a path may have spaces.
    let space = [" /", " node:", " http"].iter().filter_map(|start| front.find(start)).min().or(front.rfind(' '))?;
    let unless = |text: &str, nothing: &str| if text == nothing { String::new() } else { text.into() };
    let (name, file) = (unless(&front[..space], "<anonymous>"), unless(&front[space + 1..], "<eval>"));
    Some(ScriptFunction { name, file, line: line.parse().ok()?, column: 0 })
}

/// The frames of a profile's JavaScript functions, by the source maps below `root` if there is one.
pub fn script_frames(functions: &[ScriptFunction], root: Option<&Path>, warnings: &mut Vec<Advice>) -> Vec<Frame> {
    let (root, mut sources) = (root.and_then(|root| Root::open(root).ok()), Sources::default());
    let originals: Vec<ScriptFunction> =
        functions.iter().map(|own| sources.original(own, root.as_ref()).unwrap_or_else(|| own.clone())).collect();
    warnings.extend(sources.note());
    let mut first_columns = rustc_hash::FxHashMap::default();
    for function in &originals {
        let first = first_columns.entry(function.label()).or_insert(function.column);
        *first = function.column.min(*first);
    }
    let frame = |function: ScriptFunction| {
        let follows_namesake = first_columns[&function.label()] < function.column;
        script::frame(&if follows_namesake { script::set_apart(function) } else { function }, Tier::Optimised)
    };
    originals.into_iter().map(frame).collect()
}

/// OpenTelemetry's `profile.frame.type`, or nothing.
pub fn telemetry_type(frame: &Frame) -> &'static str {
    match frame.kind {
        Kind::Native => "native",
        Kind::Kernel => "kernel",
        Kind::Java => "jvm",
        Kind::JavaScript => "v8js",
        Kind::Jit if frame.name.contains(".py:") => "cpython",
        Kind::Jit | Kind::Marker => "",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn java_names_go_both_ways() {
        for name in ["byte[][]", "java.lang.String[]", "a.B$C", "B"] {
            assert_eq!(java_type(&java_internal_type(name)), name);
        }
        assert_eq!(java_class("a/B$$Lambda$14+0x00007f8177090218/543846639"), "a.B$$Lambda");
        let method = JavaMethod::of(&Frame::new("a.B.c(int,java.lang.String[])", Kind::Java)).unwrap();
        assert_eq!([method.class, method.name, method.descriptor], ["a/B", "c", "(I[Ljava/lang/String;)V"]);
    }

    #[test]
    fn a_script_s_name_is_split_at_its_path_and_namesakes_on_a_line_stay_apart() {
        for name in ["get size /my app/a.js:3", "<anonymous> <eval>:1", "run node:internal/main:12"] {
            assert_eq!(script_function(&Frame::new(name, Kind::JavaScript)).unwrap().label(), name);
        }
        let functions = [9, 5].map(|column| ScriptFunction { name: "e".into(), file: "/a.js".into(), line: 1, column });
        let names: Vec<_> =
            script_frames(&functions, None, &mut Vec::new()).into_iter().map(|frame| frame.name).collect();
        assert_eq!(names, ["e@9 /a.js:1", "e /a.js:1"]);
    }
}
