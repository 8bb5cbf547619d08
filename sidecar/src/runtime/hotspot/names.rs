//! Java names as the folded format spells them. Both engines go through here.

use stackweave_wire::control::MethodName;
use stackweave_wire::smap::InlinedLine;

use crate::core::model::{Frame, Kind, Tier};

/// Matches a lambda's class as other profilers spell it. The group is the part that is the same in every run.
pub const LAMBDA_PATTERN: &str = r"(\$\$Lambda)(?:\$\d+)?(?:[/.+](?:0x[0-9a-fA-F]+|\d+))?";

/// Each with its letter in a descriptor.
pub const PRIMITIVES: [(&str, &str); 8] = [
    ("byte", "B"),
    ("char", "C"),
    ("double", "D"),
    ("float", "F"),
    ("int", "I"),
    ("long", "J"),
    ("short", "S"),
    ("boolean", "Z"),
];

/// Decodes the JVM's modified UTF-8, in which a character past U+FFFF is a pair of surrogates.
pub fn text(bytes: &[u8]) -> String {
    cesu8::from_java_cesu8(bytes).unwrap_or_else(|_| String::from_utf8_lossy(bytes)).into_owned()
}

/// From `java/util/Map$Entry`. Lambdas and hidden classes lose their numbers and addresses.
pub fn class(internal: &str) -> String {
    const LAMBDA: &str = "$$Lambda";
    let is_address = |tail: &str| match tail.strip_prefix("0x") {
        Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => !tail.is_empty() && tail.bytes().all(|byte| byte.is_ascii_digit()),
    };
    let name =
        internal.rsplit_once(['/', '.', '+']).filter(|(_, tail)| is_address(tail)).map_or(internal, |(name, _)| name);
    let is_counter = |tail: &str| tail.bytes().all(|byte| byte == b'$' || byte.is_ascii_digit());
    let lambda = name.rfind(LAMBDA).map(|at| at + LAMBDA.len()).filter(|end| is_counter(&name[*end..]));
    name[..lambda.unwrap_or(name.len())].replace('/', ".")
}

/// From `[[I` or `Ljava/lang/String;`.
pub fn descriptor(descriptor: &str) -> String {
    let element = descriptor.trim_start_matches('[');
    let name = match PRIMITIVES.iter().find(|(_, letter)| *letter == element) {
        Some((primitive, _)) => (*primitive).into(),
        None => class(element.strip_prefix('L').and_then(|name| name.strip_suffix(';')).unwrap_or(element)),
    };
    name + &"[]".repeat(descriptor.len() - element.len())
}

/// `(int,java.lang.String[])` from `(I[Ljava/lang/String;)V`. Empty for what is no method's descriptor.
pub(super) fn parameters(of_method: &str) -> String {
    let Some((mut rest, _)) = of_method.strip_prefix('(').and_then(|rest| rest.rsplit_once(')')) else {
        return String::new();
    };
    let mut types = Vec::new();
    while !rest.is_empty() {
        let element = rest.trim_start_matches('[');
        let length = if element.starts_with('L') { element.find(';').map_or(element.len(), |end| end + 1) } else { 1 };
        let Some((first, others)) = rest.split_at_checked(rest.len() - element.len() + length) else { break };
        types.push(descriptor(first));
        rest = others;
    }
    format!("({})", types.join(","))
}

/// The file and the line that a number of a line number table stands for.
pub(super) fn true_place(file: &str, number: u32, inlined: &[InlinedLine]) -> (String, u32) {
    match inlined.iter().find(|place| u32::from(place.number) == number) {
        Some(place) => (place.file.clone(), place.line),
        None => (file.into(), number),
    }
}

/// The main class or the jar, from what the launcher has told the VM. The program's arguments follow.
pub(super) fn program(command: &str) -> Option<&str> {
    let mut words = command.split(' ').filter(|word| !word.starts_with("jdk.compiler/com.sun.tools.javac.launcher."));
    words.next()?.rsplit('/').next().filter(|name| !name.is_empty())
}

pub fn of_method(method: &MethodName) -> String {
    format!("{}.{}", descriptor(&method.class), method.name)
}

/// A frame that the agent has named. `AsyncGetCallTrace` does not tell tiers.
pub fn from_agent(method: &MethodName, bci: i32, lines: bool) -> Frame {
    let frame = Frame::new(of_method(method), Kind::Java);
    match stackweave_wire::line_of(&method.lines, bci) {
        Some(line) if lines => Frame { file: method.file.clone(), line, ..frame },
        _ => frame,
    }
}

/// Reads `Lpkg/Class;::method` as our agent and perf-map-agent write it, and `int pkg.Class.method(int)` as the
/// JDK does.
pub fn from_perf_map(name: &str) -> Option<Frame> {
    let of_agent = || {
        if name.contains("->") || name.contains(" in ") {
            return None;
        }
        let (owner, method) = name.split_once(";::").or_else(|| name.split_once(";."))?;
        Some(format!("{}.{}", class(owner.strip_prefix('L')?), method.split('(').next()?))
    };
    let of_jdk = || {
        let (result, rest) = name.strip_suffix(')')?.split_once('(')?.0.split_once(' ')?;
        if rest.contains([' ', ':']) || result.contains(':') {
            return None;
        }
        let (owner, method) = rest.rsplit_once('.')?;
        Some(format!("{}.{method}", class(owner)))
    };
    of_agent().or_else(of_jdk).map(|name| Frame { tier: Tier::Optimised, ..Frame::new(name, Kind::Java) })
}

/// From `app//a.B.c(B.java:7)` or `java.lang.Object.wait(java.base@17/Native Method)`.
pub fn from_thread_dump(call: &str) -> Option<Frame> {
    let (method, place) = call.split_once('(')?;
    let (class, method) = method.rsplit_once('.')?;
    // A loader and a module may stand before the class, and a hidden class's address after it.
    let class = self::class(class.rsplit('/').find(|part| !part.starts_with(|c: char| c.is_ascii_digit()))?);
    let place = place.trim_end_matches(')').rsplit('/').next()?.rsplit_once(':');
    let (file, line) = place.and_then(|(file, line)| Some((file.to_owned(), line.parse().ok()?))).unwrap_or_default();
    Some(Frame { file, line, ..Frame::new(format!("{class}.{method}"), Kind::Java) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_jdk_s_lambda_gets_one_name() {
        for tail in ["$1", "$1/123456", "$14/0x0000000800060840", "$3+0x00007f00", ".0x00007f3a", "+0x800000001"] {
            assert_eq!(class(&format!("a/Shop$$Lambda{tail}")), "a.Shop$$Lambda");
        }
        assert_eq!(class("java/lang/invoke/LambdaForm$MH+0x0000700"), "java.lang.invoke.LambdaForm$MH");
        assert_eq!(class("a/Shop$1"), "a.Shop$1");
    }

    #[test]
    fn parameters_and_programs_are_spelt_as_people_know_them() {
        assert_eq!(parameters("(I[[Ljava/lang/String;JLa/B$C;)La/B;"), "(int,java.lang.String[][],long,a.B$C)");
        assert_eq!(["()V", "", "([)V", "(La)V"].map(parameters), ["()", "", "()", "(La)"]);
        let commands =
            ["/opt/shop.jar -p 80", "app/a.Main x/y", "jdk.compiler/com.sun.tools.javac.launcher.Main A.java", ""];
        assert_eq!(commands.map(program), [Some("shop.jar"), Some("a.Main"), Some("A.java"), None]);
    }

    #[test]
    fn descriptors_map_names_and_surrogates_are_spelt_as_in_source() {
        assert_eq!([descriptor("[[B"), descriptor("[Ljava/lang/String;")], ["byte[][]", "java.lang.String[]"]);
        for name in ["La/Shop;::sell", "void a.Shop.sell(int, java.lang.String)"] {
            assert_eq!(from_perf_map(name).unwrap().name, "a.Shop.sell");
        }
        assert_eq!(from_perf_map("Interpreter"), None);
        assert_eq!(text(b"a\xed\xa0\xbd\xed\xb8\x80\xc3\xa9"), "a\u{1f600}\u{e9}");
    }
}
