//! How frames are spelt, and which stacks are shown. The spelling is that of the folded format.

use indexmap::IndexSet;
use regex::Regex;
use rustc_hash::FxBuildHasher;

use super::{Frame, FrameId, Key, Kind, Owner, Profile, Tier};
use crate::core::advice::Advice;
use crate::core::text::is_unprintable;

#[derive(Clone, Debug, Default)]
pub struct View {
    pub threads: bool,
    pub tiers: bool,
    pub lines: bool,
    pub reverse: bool,
    /// If there are any, a stack needs a frame that one of them matches.
    pub include: Vec<Regex>,
    pub exclude: Vec<Regex>,
}

/// A frame as it is shown.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Label {
    pub name: String,
    /// Such as `_[j]`.
    pub suffix: &'static str,
}

impl Label {
    /// No name may hold `;` or a line break, or end in what could be taken for a count.
    fn new(name: &str, suffix: &'static str) -> Self {
        let safe = |c: char| match c {
            ';' => ':',
            c if is_unprintable(c) => ' ',
            c => c,
        };
        let plain = name.bytes().all(|byte| byte != b';' && (b' '..=b'~').contains(&byte));
        let mut name =
            if plain { name.trim().to_owned() } else { name.chars().map(safe).collect::<String>().trim().into() };
        let front = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        if let Some(space) = front.chars().next_back().filter(|c| c.is_whitespace() && suffix.is_empty()) {
            name.replace_range(front.len() - space.len_utf8()..front.len(), "_");
        }
        Self { name: if name.is_empty() { "[unknown]".into() } else { name }, suffix }
    }

    pub fn tier(&self) -> Tier {
        match self.suffix {
            "_[0]" => Tier::Interpreted,
            "_[1]" => Tier::Baseline,
            "_[i]" => Tier::Inlined,
            _ => Tier::Optimised,
        }
    }

    pub fn text(&self) -> String {
        [&self.name, self.suffix].concat()
    }
}

impl View {
    pub fn label(&self, frame: &Frame) -> Label {
        let suffix = match (frame.kind, frame.tier) {
            (Kind::Kernel, _) => "_[k]",
            (_, Tier::Interpreted) if self.tiers => "_[0]",
            (_, Tier::Baseline) if self.tiers => "_[1]",
            (_, Tier::Inlined) if self.tiers => "_[i]",
            (Kind::Java | Kind::JavaScript | Kind::Jit, _) => "_[j]",
            (Kind::Native | Kind::Marker, _) => "",
        };
        if self.lines
            && frame.line > 0
            && let Some(front) = frame.name_before_line()
        {
            return Label::new(&format!("{front}:{}", frame.line), suffix);
        }
        if self.lines && frame.line > 0 && !frame.kind.is_named_by_place() {
            let file = frame.file.rsplit('/').next().filter(|file| !file.is_empty());
            let file = file.map(|file| format!(" {file}")).unwrap_or_default();
            return Label::new(&format!("{}{file}:{}", frame.name, frame.line), suffix);
        }
        Label::new(&frame.name, suffix)
    }

    /// Tells if the filters leave nothing of a profile that has stacks.
    pub(crate) fn note_on_filters(&self, profile: &Profile) -> Option<Advice> {
        if self.include.is_empty() && self.exclude.is_empty() || profile.weights.is_empty() {
            return None;
        }
        let (labeller, mut frames) = (Labeller::new(profile, self), Vec::new());
        if profile.weights.keys().any(|key| labeller.frames(key, &mut frames)) {
            return None;
        }
        let cause = match (self.include.is_empty(), self.exclude.is_empty()) {
            (false, true) => "no stack has a frame that --include matches",
            (true, _) => "every stack has a frame that --exclude matches",
            (false, false) => "no stack passes both --include and --exclude",
        };
        Some(Advice::new(cause, "leave the filter out to see how frames are spelt; it is a regular expression"))
    }

    fn roots(&self, owner: &Owner) -> Vec<Label> {
        let thread = match (owner.thread.as_str(), owner.tid) {
            ("", 0) => None,
            ("", tid) => Some(format!("[tid={tid}]")),
            (name, 0) => Some(format!("[{name}]")),
            (name, tid) => Some(format!("[{name} tid={tid}]")),
        };
        let process = Some(owner.process.clone()).filter(|name| !name.is_empty());
        let task = owner.task().map(|task| format!("[{task}]"));
        let [thread, task] = if self.threads { [thread, task] } else { [None, None] };
        [process, thread, task].iter().flatten().map(|name| Label::new(name, "")).collect()
    }
}

/// Turns a profile's stacks into stacks of labels.
pub struct Labeller<'a> {
    profile: &'a Profile,
    view: &'a View,
    pub labels: IndexSet<Label, FxBuildHasher>,
    /// By label.
    pub kinds: Vec<Kind>,
    /// By frame.
    pub of_frame: Vec<u32>,
    of_owner: Vec<Vec<u32>>,
    /// By label: whether it is included, and whether it is excluded.
    matches: Vec<(bool, bool)>,
}

impl<'a> Labeller<'a> {
    pub fn new(profile: &'a Profile, view: &'a View) -> Self {
        let (mut labels, mut kinds) = (IndexSet::default(), Vec::new());
        let mut intern = |label: Label, kind: Kind| {
            let (index, is_new) = labels.insert_full(label);
            kinds.extend(is_new.then_some(kind));
            index as u32
        };
        let of_frame = profile.frames.iter().map(|frame| intern(view.label(frame), frame.kind)).collect();
        let roots = |owner| view.roots(owner).into_iter().map(|label| intern(label, Kind::Marker)).collect();
        let of_owner = profile.owners.iter().map(roots).collect();
        let hit = |patterns: &[Regex], label: &Label| {
            patterns.iter().any(|pattern| pattern.is_match(&label.name) || pattern.is_match(&label.text()))
        };
        let matches = labels.iter().map(|label| (hit(&view.include, label), hit(&view.exclude, label))).collect();
        Self { profile, view, labels, kinds, of_frame, of_owner, matches }
    }

    /// Reads a row's frames, root first, and tells whether the view shows it.
    pub fn frames(&self, key: &Key, frames: &mut Vec<FrameId>) -> bool {
        self.profile.stacks.read(key.stack, frames);
        if self.view.include.is_empty() && self.view.exclude.is_empty() {
            return true;
        }
        let labels =
            frames.iter().map(|frame| &self.of_frame[*frame as usize]).chain(&self.of_owner[key.owner as usize]);
        let (included, excluded) = labels.fold((self.view.include.is_empty(), false), |(included, excluded), label| {
            let (includes, excludes) = self.matches[*label as usize];
            (included | includes, excluded | excludes)
        });
        included && !excluded
    }

    /// As [`Self::frames`], but with labels, the process and thread among them, in the view's direction.
    pub fn stack(&self, key: &Key, labels: &mut Vec<u32>) -> bool {
        let shown = self.frames(key, labels);
        for frame in labels.iter_mut() {
            *frame = self.of_frame[*frame as usize];
        }
        labels.splice(..0, self.of_owner[key.owner as usize].iter().copied());
        if self.view.reverse {
            labels.reverse();
        }
        shown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_can_break_a_folded_line() {
        for (name, spelt) in
            [("a;b\r\nc", "a:b  c"), ("worker 12", "worker_12"), ("v 1.5 ", "v_1.5"), ("\n", "[unknown]")]
        {
            assert_eq!(Label::new(name, "").text(), spelt);
        }
        assert_eq!(Label::new("f 12", "_[j]").text(), "f 12_[j]");
    }
}
