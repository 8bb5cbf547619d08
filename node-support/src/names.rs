//! The names that V8 writes to perf maps and jitdump files.

use crate::{Function, Tier};

#[derive(Debug, PartialEq, Eq)]
pub enum Name {
    Function(Function, Tier),
    /// V8's own code, by the name of its symbol.
    Builtin(String),
    /// A regular expression, WebAssembly, or a function whose line was cut short.
    Other(String),
}

const FUNCTION_TAGS: [&str; 6] = ["JS", "LazyCompile", "Function", "Eval", "Script", "InterpretedFunction"];

/// Longer marks stand before those that they start with. Only one is taken off, as a name may start with a star.
const MARKS: [(&str, Tier); 10] = [
    ("o*'", Tier::Optimised),
    ("o+'", Tier::Optimised),
    ("o*", Tier::Optimised),
    ("o+", Tier::Optimised),
    ("*'", Tier::Optimised),
    ("+'", Tier::Optimised),
    ("*", Tier::Optimised),
    ("+", Tier::Optimised),
    ("^", Tier::Baseline),
    ("~", Tier::Interpreted),
];

/// Both a name and a path may hold spaces.
fn split_file(text: &str) -> Option<(&str, &str)> {
    let starts = [" /", " file:", " node:", " ext:", " http:", " https:", " webpack"];
    let at = starts.iter().filter_map(|start| text.find(start)).min().or_else(|| text.rfind(' '))?;
    Some((&text[..at], &text[at + 1..]))
}

fn function(text: &str) -> Option<Function> {
    let (front, last) = text.rsplit_once(':')?;
    let last = last.parse().ok()?;
    // Old versions give no column.
    let with_column = front.rsplit_once(':').and_then(|(front, line)| Some((front, line.parse().ok()?, last)));
    let (front, line, column) = with_column.unwrap_or((front, last, 0));
    let (name, file) = split_file(front)?;
    Some(Function { name: name.into(), file: file.into(), line, column })
}

/// `None` if V8 did not write it.
pub fn parse(name: &str) -> Option<Name> {
    if let Some(source) = name.strip_prefix("RegExp.").and_then(|rest| rest.split_once(" src: '")) {
        return Some(Name::Other(format!(
            "RegExp:{}",
            source.1.rsplit_once("' flags: ").map_or(source.1, |(source, _)| source)
        )));
    }
    match name.split_once(':')? {
        (_, rest) if rest.starts_with(':') => None,
        ("Builtin", builtin) => Some(Name::Builtin(format!("Builtins_{builtin}"))),
        ("BytecodeHandler", bytecode) => {
            let (bytecode, width) = bytecode.split_once('.').unwrap_or((bytecode, ""));
            Some(Name::Builtin(format!("Builtins_{bytecode}{width}Handler")))
        }
        (tag, rest) if FUNCTION_TAGS.contains(&tag) => {
            let marked = MARKS.iter().find_map(|(mark, tier)| Some((rest.strip_prefix(mark)?, *tier)));
            let (text, tier) = marked.unwrap_or((rest, Tier::Interpreted));
            let other = || Name::Other(text.trim_end_matches("-liftoff").trim_end_matches("-turbofan").into());
            Some(function(text).map_or_else(other, |function| Name::Function(function, tier)))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_gives_a_name_without_its_tier() {
        for (written, label, tier) in [
            ("JS:~f /srv/my app/a.js:2:14", "f /srv/my app/a.js:2", Tier::Interpreted),
            ("JS:^get size node:fs:3:1", "get size node:fs:3", Tier::Baseline),
            ("JS:+' file:///a.mjs:3:69", "<anonymous> /a.mjs:3", Tier::Optimised),
            ("JS:**star a.js:1:1", "*star a.js:1", Tier::Optimised),
            ("JS:o*'loop /a.js:4:2", "loop /a.js:4", Tier::Optimised),
            ("JS:open /a.js:4:2", "open /a.js:4", Tier::Interpreted),
            ("LazyCompile:*old /a.js:7", "old /a.js:7", Tier::Optimised),
            ("Eval:~ :1:1", "<anonymous> <eval>:1", Tier::Interpreted),
        ] {
            let Some(Name::Function(function, found)) = parse(written) else { panic!("{written}") };
            assert_eq!((function.label().as_str(), found), (label, tier));
        }
        assert_eq!(parse("RegExp.> src: 'a+' flags: ''"), Some(Name::Other("RegExp:a+".into())));
        assert_eq!(parse("JS:wasm-function[0]-0-liftoff"), Some(Name::Other("wasm-function[0]-0".into())));
        assert_eq!(parse("BytecodeHandler:Ldar.Wide"), Some(Name::Builtin("Builtins_LdarWideHandler".into())));
        assert_eq!([parse("py::f:a.py"), parse("Script::run")], [None, None]);
    }
}
