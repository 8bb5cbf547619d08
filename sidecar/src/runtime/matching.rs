//! Finds the names that stand for one function in several profiles: other tools spell it otherwise, and other builds
//! give it another line or number.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::Regex;
use rustc_hash::{FxHashMap, FxHashSet};

use super::jit_frame;
use super::spelling::{java_class, script_function};
use crate::core::model::{Frame, Kind, Pid};
use crate::core::profile::Profile;
use crate::core::symbol::without_parameters;

/// `java/lang/Thread.run`, and `Ljava/lang/Thread:::run` as stackcollapse-perf.pl leaves it. A class starts with a
/// capital, unlike the package in Go's `net/http.Serve`.
static INTERNAL_METHOD: LazyLock<Regex> = LazyLock::new(|| {
    let class = r"L?(?<class>(?:[a-z_][\w$]*/)+[A-Z$_][\w$]*(?:[/.+](?:0x[0-9a-f]+|\d+))*)";
    Regex::new(&format!(r"^{class}(?:\.|[:;]::)(?<method>[\w$<>]+)(?:\(.*)?$")).expect("it is constant")
});
/// A method of an anonymous class. A constructor tells nothing of which class it is.
static ANONYMOUS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^(?<outer>[^ (]+\$)\d+(?<method>\.[\w$]+)$").expect("it is constant"));

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Name {
    text: String,
    kind: Kind,
}

impl Name {
    fn of(frame: &Frame) -> Self {
        Self { text: frame.name.clone(), kind: frame.kind }
    }

    fn is_of_program(&self) -> bool {
        self.kind != Kind::Kernel && !(self.kind == Kind::Marker && self.text.starts_with('['))
    }

    /// As we would spell it.
    fn in_our_spelling(&self) -> Self {
        if let Some(found) = INTERNAL_METHOD.captures(&self.text) {
            return Self { text: format!("{}.{}", java_class(&found["class"]), &found["method"]), kind: Kind::Java };
        }
        if let Some((class, method)) = self.text.rsplit_once('.').filter(|(class, _)| class.contains("$$Lambda")) {
            return Self { text: format!("{}.{method}", java_class(class)), kind: self.kind };
        }
        let of_map = jit_frame(&self.text);
        if of_map.kind == Kind::JavaScript { Self::of(&of_map) } else { self.clone() }
    }

    /// What is left of it in any build.
    fn stem(&self) -> String {
        let script = script_function(&Frame::new(&self.text, Kind::JavaScript)).filter(|_| self.kind != Kind::Java);
        match (script, self.text.rsplit_once(':')) {
            (Some(_), Some((front, _))) => front.into(),
            _ => ANONYMOUS.replace(without_parameters(&self.text), "$outer$method").into_owned(),
        }
    }
}

/// How a file spells a function.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Manner {
    kind: Kind,
    is_ours: bool,
}

/// The profiles of one run of a program, or one profile that does not tell its run.
#[derive(Default)]
struct Run {
    pids: BTreeSet<Pid>,
    names: FxHashSet<Name>,
    /// What the methods of anonymous classes call, all in our spelling.
    callees: FxHashMap<String, FxHashSet<String>>,
}

impl Run {
    fn add_callees(&mut self, profile: &Profile) {
        let is_anonymous: Vec<bool> = profile.frames.iter().map(|frame| ANONYMOUS.is_match(&frame.name)).collect();
        if !is_anonymous.contains(&true) {
            return;
        }
        let (mut calls, mut stack) = (FxHashSet::default(), Vec::new());
        for key in profile.weights.keys() {
            profile.stacks.read(key.stack, &mut stack);
            calls.extend(
                stack.windows(2).map(|call| [call[0], call[1]]).filter(|[caller, _]| is_anonymous[*caller as usize]),
            );
        }
        for call in calls {
            let [caller, callee] = call.map(|frame| Name::of(&profile.frames[frame as usize]).in_our_spelling());
            self.callees.entry(caller.text).or_default().insert(callee.stem());
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Merge,
    /// Functions that cannot be paired are added up under what they have in common, so that none seems new.
    Comparison,
}

#[derive(Default)]
pub struct Matcher {
    runs: Vec<Run>,
}

pub struct Renaming(FxHashMap<Name, Name>);

impl Matcher {
    pub fn add(&mut self, profile: &Profile) {
        let pids: BTreeSet<Pid> = profile.owners.iter().map(|owner| owner.pid).filter(|pid| *pid > 1).collect();
        if self.runs.last().is_none_or(|last| last.pids != pids || pids.is_empty()) {
            self.runs.push(Run { pids, ..Run::default() });
        }
        if let Some(run) = self.runs.last_mut() {
            run.names.extend(profile.frames.iter().map(Name::of));
            run.add_callees(profile);
        }
    }

    /// Whether methods have a callee in common, or none at all.
    fn call_alike(&self, methods: &[&Name]) -> bool {
        let of_method =
            |method: &&Name| self.runs.iter().filter_map(|run| run.callees.get(&method.text)).flatten().collect();
        let callees: Vec<FxHashSet<&String>> = methods.iter().map(of_method).collect();
        callees.windows(2).all(|pair| !pair[0].is_disjoint(&pair[1]) || pair[0].is_empty() && pair[1].is_empty())
    }

    /// For names of one stem, by run: whether those that differ are to go by the stem, which is true of each of them.
    fn are_one(&self, stem: &str, sides: &[BTreeSet<&Name>], differing: &[&Name], purpose: Purpose) -> bool {
        if sides.iter().filter(|side| differing.iter().any(|name| side.contains(name))).count() < 2 {
            return false;
        }
        let has_one_each = sides.iter().all(|side| side.len() == 1);
        if sides.iter().any(|side| side.iter().all(|name| name.text == stem)) {
            true
        } else if differing.iter().any(|name| name.kind == Kind::JavaScript) {
            purpose == Purpose::Comparison || has_one_each && !stem.starts_with("<anonymous>")
        } else {
            has_one_each && differing.iter().all(|name| ANONYMOUS.is_match(&name.text)) && self.call_alike(differing)
        }
    }

    /// Where all spell their names one way, those stay. Otherwise they become ours.
    fn spellings(&self) -> FxHashMap<&Name, Name> {
        let all: FxHashSet<&Name> =
            self.runs.iter().flat_map(|run| &run.names).filter(|name| name.is_of_program()).collect();
        let mut ours: FxHashMap<&Name, Name> = all.into_iter().map(|name| (name, name.in_our_spelling())).collect();
        let stems: FxHashMap<&Name, String> = ours.iter().map(|(name, own)| (*name, own.stem())).collect();
        let (mut manners, mut disagree) = (FxHashMap::<&str, BTreeSet<Manner>>::default(), false);
        for run in &self.runs {
            let mut own = FxHashMap::<&str, BTreeSet<Manner>>::default();
            for name in run.names.iter().filter(|name| name.is_of_program()) {
                own.entry(&stems[name])
                    .or_default()
                    .insert(Manner { kind: name.kind, is_ours: ours[name].text == name.text });
            }
            for (stem, manner) in own {
                disagree |= manners.entry(stem).or_insert_with(|| manner.clone()).is_disjoint(&manner);
            }
        }
        let mut kinds = FxHashMap::<String, Kind>::default();
        for own in ours.values() {
            let kind = kinds.entry(own.text.clone()).or_default();
            *kind = own.kind.max(*kind);
        }
        for (name, own) in &mut ours {
            *own = if disagree { Name { text: own.text.clone(), kind: kinds[&own.text] } } else { (*name).clone() };
        }
        ours
    }

    pub fn renaming(&self, purpose: Purpose) -> Renaming {
        if self.runs.len() < 2 {
            return Renaming(FxHashMap::default());
        }
        let spellings = self.spellings();
        let stems: FxHashMap<&Name, String> = spellings.values().map(|name| (name, name.stem())).collect();
        let mut by_stem = FxHashMap::<&str, Vec<BTreeSet<&Name>>>::default();
        for run in &self.runs {
            let mut own = FxHashMap::<&str, BTreeSet<&Name>>::default();
            for name in run.names.iter().filter_map(|name| spellings.get(name)) {
                own.entry(&stems[name]).or_default().insert(name);
            }
            for (stem, names) in own {
                let sides = by_stem.entry(stem).or_default();
                if !sides.contains(&names) {
                    sides.push(names);
                }
            }
        }
        let mut shared = FxHashMap::default();
        for (stem, sides) in &by_stem {
            let differing: Vec<&Name> =
                sides.iter().flatten().copied().filter(|name| !sides.iter().all(|side| side.contains(name))).collect();
            if self.are_one(stem, sides, &differing, purpose) {
                let kind = differing.iter().map(|name| name.kind).max().unwrap_or_default();
                shared.extend(differing.into_iter().map(|name| (name, Name { text: (*stem).into(), kind })));
            }
        }
        let new_name = |(old, spelt): (&&Name, &Name)| ((*old).clone(), shared.get(spelt).unwrap_or(spelt).clone());
        Renaming(spellings.iter().map(new_name).filter(|(old, new)| old != new).collect())
    }
}

impl Renaming {
    pub fn apply(&self, profile: Profile) -> Profile {
        if self.0.is_empty() {
            return profile;
        }
        profile.with_frames(|frame| match self.0.get(&Name::of(&frame)) {
            Some(new) => Frame { name: new.text.clone(), kind: new.kind, ..frame },
            None => frame,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each side is one stack. A name that ends in `!` has no suffix in its file.
    fn matched(sides: [&[&str]; 2], purpose: Purpose) -> [Vec<String>; 2] {
        let profiles = sides.map(|names| {
            let mut profile = Profile::default();
            for name in names {
                let kind = if name.contains(".js") { Kind::JavaScript } else { Kind::Java };
                profile.frame(
                    name.strip_suffix('!').map_or(Frame::new(*name, kind), |name| Frame::new(name, Kind::Native)),
                );
            }
            profile.add(0, 0, &Vec::from_iter(0..names.len() as u32), 1, None);
            profile.owner(Default::default());
            profile
        });
        let mut matcher = Matcher::default();
        profiles.iter().for_each(|profile| matcher.add(profile));
        let spelt = |frame: &Frame| format!("{}{}", frame.name, if frame.kind == Kind::Native { "!" } else { "" });
        profiles.map(|profile| matcher.renaming(purpose).apply(profile).frames.iter().map(spelt).collect())
    }

    #[test]
    fn one_function_gets_one_name() {
        for (before, after) in [
            ("java/lang/Thread.run!", "java.lang.Thread.run"),
            ("Ljava/lang/Thread:::run", "java.lang.Thread.run"),
            ("Shop.main!", "Shop.main"),
            ("a/B$$Lambda$3.0x00007f12.run!", "a.B$$Lambda.run"),
            ("JS:*price /a.js:3:15!", "price /a.js:3"),
            ("a.B.c(int)", "a.B.c"),
        ] {
            for purpose in [Purpose::Merge, Purpose::Comparison] {
                assert_eq!(matched([&[before], &[after]], purpose), [[after], [after]], "{before}");
            }
        }
        assert_eq!(matched([&["price /a.js:3"], &["price /a.js:9"]], Purpose::Merge), [["price /a.js"]; 2]);
        assert_eq!(
            matched([&["a/B$1.run!", "a/B.c!"], &["a.B$2.run", "a.B.c"]], Purpose::Merge),
            [["a.B$.run", "a.B.c"]; 2]
        );
    }

    #[test]
    fn what_may_be_two_functions_stays_apart() {
        let cases: [[&[&str]; 2]; 9] = [
            [&["a.B$1.run", "a.B.c"], &["a.B$2.run", "a.B.d"]],
            [&["a.B$1.<init>"], &["a.B$2.<init>"]],
            [&["a.B.lambda$main$0"], &["a.B.lambda$main$1"]],
            [&["a.B$1.run", "a.B$2.run"], &["a.B$3.run"]],
            [&["get /a.js:3", "get /a.js:9"], &["get /a.js:3"]],
            [&["<anonymous> /a.js:3"], &["<anonymous> /a.js:9"]],
            [&["a.B.c(int)"], &["a.B.c(long)"]],
            [&["net/http.Serve!"], &["net.http.Serve"]],
            [&["a/B.c!", "a/B.d!"], &["a/B.c!"]],
        ];
        for sides in cases {
            assert_eq!(matched(sides, Purpose::Merge), sides);
        }
        let moved = matched(
            [&["get /a.js:1", "get /a.js:3", "get /a.js:5"], &["get /a.js:1", "get /a.js:4"]],
            Purpose::Comparison,
        );
        assert_eq!(moved, [["get /a.js:1", "get /a.js"]; 2]);
    }
}
