//! Recording, and reading the result.

use regex::Regex;
use serde_json::Value;

use crate::process::{Running, Scratch};
use crate::tools::{Line, stackweave};

pub const OUTPUTS: &str = "-o out.folded --summary summary.json";

/// Folded text.
pub struct Stacks(pub String);

impl Stacks {
    /// The weight of the stacks that match a regular expression.
    pub fn weight(&self, pattern: &str) -> f64 {
        self.only(pattern).0.lines().filter_map(|line| line.rsplit_once(' ')?.1.parse::<f64>().ok()).sum()
    }

    pub fn only(&self, pattern: &str) -> Self {
        self.keep(pattern, true)
    }

    /// The stacks that end in user code. On a busy machine a twentieth of a loop's samples can be in interrupts.
    pub fn outside_kernel(&self) -> Self {
        self.keep(r"_\[k\]$", false)
    }

    fn keep(&self, pattern: &str, if_matched: bool) -> Self {
        let pattern = Regex::new(pattern).expect("a regular expression");
        let matches =
            |line: &&str| line.rsplit_once(' ').is_some_and(|(stack, _)| pattern.is_match(stack) == if_matched);
        Self(self.0.lines().filter(matches).flat_map(|line| [line, "\n"]).collect())
    }

    /// The frames with this text in them, each as often as its stack's weight.
    pub fn frames(&self, text: &str) -> f64 {
        self.0
            .lines()
            .filter_map(|line| Some(line.matches(text).count() as f64 * line.rsplit_once(' ')?.1.parse::<f64>().ok()?))
            .sum()
    }

    /// In percent.
    pub fn share(&self, pattern: &str) -> f64 {
        100.0 * self.weight(pattern) / self.weight("")
    }

    pub fn heaviest(&self) -> String {
        let mut lines: Vec<&str> = self.0.lines().collect();
        lines.sort_by_key(|line| {
            std::cmp::Reverse(line.rsplit(' ').next().and_then(|weight| weight.parse::<u64>().ok()))
        });
        let both_ends = |line: &&str| match line.get(line.len().saturating_sub(300)..) {
            Some(end) if line.len() > 500 => format!("\n{line:.200}…{end}"),
            _ => format!("\n{line}"),
        };
        lines.iter().take(6).map(both_ends).collect()
    }

    #[track_caller]
    pub fn assert_share(&self, pattern: &str, expected: impl std::ops::RangeBounds<f64> + std::fmt::Debug) {
        let (share, all) = (self.share(pattern), self.weight(""));
        let is_unwanted = expected.contains(&0.0);
        assert!(
            expected.contains(&share),
            "`{pattern}` has {share:.2}% of {all}, not {expected:?}:{}",
            self.keep(pattern, is_unwanted).heaviest()
        );
    }

    /// 60, 30 and 10 percent, each within 3 points.
    #[track_caller]
    pub fn assert_split(&self, patterns: [&str; 3]) {
        let three = self.only(&patterns.join("|"));
        assert!(three.weight("") > 0.0, "none of {patterns:?}:{}", self.heaviest());
        patterns
            .into_iter()
            .zip([60.0, 30.0, 10.0])
            .for_each(|(pattern, share)| three.assert_share(pattern, share - 3.0..=share + 3.0));
    }
}

pub struct Recording {
    pub stacks: Stacks,
    pub summary: Value,
    pub run: Running,
}

impl Recording {
    /// Runs a whole command line that has [`OUTPUTS`].
    #[track_caller]
    pub fn of(line: &[String]) -> Self {
        let scratch = Scratch::default();
        Self::from(&scratch, scratch.run(line))
    }

    #[track_caller]
    pub fn from(scratch: &Scratch, run: Running) -> Self {
        Self {
            stacks: Stacks(scratch.read("out.folded")),
            summary: serde_json::from_str(&scratch.read("summary.json")).expect("JSON"),
            run,
        }
    }

    #[track_caller]
    pub fn launch(flags: &str, command: Line) -> Self {
        Self::of(&[stackweave(&format!("record {OUTPUTS} {flags} --")), command].concat())
    }

    #[track_caller]
    pub fn attach(pid: i32, flags: &str) -> Self {
        Self::of(&stackweave(&format!("record {OUTPUTS} -p {pid} {flags}")))
    }

    /// Records until the target has worked for so long, so that a busy machine gives no fewer samples.
    #[track_caller]
    pub fn of_work(target: &Running, flags: &str, seconds: f64) -> Self {
        Self::of_work_by(stackweave(""), target, flags, seconds)
    }

    #[track_caller]
    pub fn of_work_by(program: Line, target: &Running, flags: &str, seconds: f64) -> Self {
        let scratch = Scratch::default();
        let mut run = scratch.start(
            &[program, crate::tools::words(&format!("record {OUTPUTS} -p {} {flags}", target.innermost()))].concat(),
        );
        run.wait_to_say("recording");
        target.wait_for_work(seconds);
        run.signal(nix::sys::signal::Signal::SIGINT);
        assert!(run.wait().success(), "{run}");
        Self::from(&scratch, run)
    }

    /// A number of the summary, such as `samples` or `cross_check/agreed`.
    #[track_caller]
    pub fn count(&self, name: &str) -> f64 {
        self.summary.pointer(&format!("/{name}")).and_then(Value::as_f64).expect("a count")
    }

    #[track_caller]
    pub fn assert_says(&self, text: &str) {
        assert!(self.run.stderr().contains(text), "expected `{text}`: {}", self.run);
    }
}
