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
/// The numbers that a compiler gives to anonymous classes and to lambdas.
static NUMBER: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\$\d+\b").expect("it is constant"));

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
        !matches!(self.kind, Kind::Kernel | Kind::Marker)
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
            _ => NUMBER.replace_all(without_parameters(&self.text), "$$").into_owned(),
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

/// For names of one stem, by run: the name that those which differ are to share, if that is safe.
fn common_name(stem: &str, sides: &[BTreeSet<&Name>], purpose: Purpose) -> Option<Name> {
    let is_everywhere = |name: &&&Name| sides.iter().all(|side| side.contains(**name));
    let rests: Vec<Vec<&Name>> =
        sides.iter().map(|side| side.iter().filter(|name| !is_everywhere(name)).copied().collect()).collect();
    let last = rests.iter().flatten().next_back()?;
    let kind = rests.iter().flatten().map(|name| name.kind).max()?;
    if rests.iter().filter(|rest| !rest.is_empty()).count() < 2 {
        return None;
    }
    let is_only_spelling = |side: &BTreeSet<&Name>| side.len() == 1 && side.iter().all(|name| name.text == stem);
    let has_one_each = sides.iter().all(|side| side.len() == 1);
    if sides.iter().any(is_only_spelling) {
        Some(Name { text: stem.into(), kind })
    } else if has_one_each && !stem.starts_with("<anonymous>") && !last.text.ends_with(')') {
        Some(Name { text: last.text.clone(), kind })
    } else {
        (kind == Kind::JavaScript && purpose == Purpose::Comparison).then(|| Name { text: stem.into(), kind })
    }
}

impl Matcher {
    pub fn add(&mut self, profile: &Profile) {
        let pids: BTreeSet<Pid> = profile.owners.iter().map(|owner| owner.pid).filter(|pid| *pid > 1).collect();
        if self.runs.last().is_none_or(|last| last.pids != pids || pids.is_empty()) {
            self.runs.push(Run { pids, names: FxHashSet::default() });
        }
        if let Some(run) = self.runs.last_mut() {
            run.names.extend(profile.frames.iter().map(Name::of));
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
            let Some(common) = common_name(stem, sides, purpose) else { continue };
            let differing = sides.iter().flatten().filter(|name| !sides.iter().all(|side| side.contains(**name)));
            shared.extend(differing.map(|name| (*name, common.clone())));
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

    /// A name that ends in `!` has no suffix in its file.
    fn matched(sides: [&[&str]; 2], purpose: Purpose) -> [Vec<String>; 2] {
        let profiles = sides.map(|names| {
            let mut profile = Profile::default();
            for name in names {
                let kind = if name.contains(".js") { Kind::JavaScript } else { Kind::Java };
                profile.frame(
                    name.strip_suffix('!').map_or(Frame::new(*name, kind), |name| Frame::new(name, Kind::Native)),
                );
            }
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
            ("price /a.js:3", "price /a.js:9"),
            ("a/B$1.run!", "a.B$2.run"),
            ("a.B.lambda$main$0", "a.B.lambda$main$1"),
            ("a.B.c(int)", "a.B.c"),
        ] {
            for purpose in [Purpose::Merge, Purpose::Comparison] {
                assert_eq!(matched([&[before], &[after]], purpose), [[after], [after]], "{before}");
            }
        }
    }

    #[test]
    fn what_may_be_two_functions_stays_apart() {
        let cases: [[&[&str]; 2]; 6] = [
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
