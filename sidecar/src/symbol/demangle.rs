//! C++ and Rust names as a programmer writes them, without parameter lists.

use cpp_demangle::{DemangleOptions, Symbol};

/// Back references can make a short symbol expand without bound.
const MAX_NAME: usize = 4096;

/// What compilers append to the copies and parts of a function.
const CLONES: [&str; 8] = ["cold", "part", "isra", "constprop", "llvm", "lto_priv", "localalias", "__uniq"];

struct Bounded(String);

impl std::fmt::Write for Bounded {
    fn write_str(&mut self, text: &str) -> std::fmt::Result {
        self.0.push_str(text);
        if self.0.len() > MAX_NAME { Err(std::fmt::Error) } else { Ok(()) }
    }
}

/// Some languages have dots in their names, so the marks count only where nothing but marks and numbers follows.
fn without_clone_marks(symbol: &str) -> &str {
    let (mut kept, mut rest, mut has_number) = (symbol, symbol, false);
    while let Some((front, word)) = rest.rsplit_once('.').filter(|(front, _)| !front.is_empty()) {
        let is_number = word.starts_with(|c: char| c.is_ascii_digit())
            || word.len() >= 8 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
        if CLONES.contains(&word) && (has_number || matches!(word, "cold" | "localalias")) {
            kept = front;
        } else if !is_number {
            break;
        }
        rest = front;
        has_number = is_number;
    }
    kept
}

pub fn demangle(symbol: &str) -> String {
    let symbol = without_clone_marks(symbol);
    let has_hash =
        symbol.len().checked_sub(20).and_then(|at| symbol.get(at..)).is_some_and(|end| end.starts_with("17h"));
    if (symbol.starts_with("_R") || has_hash)
        && let Ok(name) = rustc_demangle::try_demangle(symbol)
    {
        return format!("{name:#}");
    }
    let cpp = || {
        let (options, mut name) = (DemangleOptions::new().no_params().no_return_type(), Bounded(String::new()));
        let whole = Symbol::new(symbol).ok()?.structured_demangle(&mut name, &options).is_ok();
        (whole || name.0.len() > MAX_NAME).then_some(name.0)
    };
    symbol.starts_with("_Z").then(cpp).flatten().unwrap_or_else(|| symbol.to_owned())
}

/// For names that another tool has demangled: drops a closing parameter list, and what follows it.
pub fn without_parameters(name: &str) -> &str {
    let core = name.trim_end_matches([' ', '&']).trim_end_matches(" const");
    if !core.ends_with(')') {
        return name;
    }
    let mut depth = 0;
    let opening = core.bytes().rposition(|byte| {
        depth += i32::from(byte == b')') - i32::from(byte == b'(');
        depth == 0
    });
    let front = opening.map(|at| &core[..at]);
    front
        .filter(|front| !front.is_empty() && !front.ends_with([' ', '.']) && !front.ends_with("operator"))
        .unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_compiler_s_marks_are_cut_off() {
        for marked in ["f.cold", "f.cold.1", "f.constprop.0.isra.0.cold", "f.llvm.A1B2C3D4E5", "f.part.0.localalias"] {
            assert_eq!(demangle(marked), "f");
        }
        for own in ["main.coldStart", "cache.(*LRU).coldMiss", "mime.part.Read", "main.part", "main.init.0"] {
            assert_eq!(demangle(own), own);
        }
    }

    #[test]
    fn names_lose_their_mangling_parameters_and_clone_marks() {
        for (symbol, name) in [
            ("_ZN4shop4spinIiEEvT_", "shop::spin<int>"),
            ("_ZNK3Foo3barEi.cold", "Foo::bar"),
            ("_ZN4core3fmt5write17h0123456789abcdefE.llvm.42", "core::fmt::write"),
            ("_RNvCs1234_7mycrate3foo", "mycrate::foo"),
            ("inflate.part.0", "inflate"),
            ("main.(*T).run", "main.(*T).run"),
            ("_Zbroken", "_Zbroken"),
            ("i", "i"),
        ] {
            assert_eq!(demangle(symbol), name);
        }
    }

    #[test]
    fn only_a_closing_parameter_list_is_dropped() {
        assert_eq!(without_parameters("(anonymous namespace)::f(int (*)(char)) const"), "(anonymous namespace)::f");
        for name in ["A::operator()", "main.(*T).run", "(garbage collector)", "Stub (1)"] {
            assert_eq!(without_parameters(name), name);
        }
    }
}
