//! The commands of the README, of the recipes and of the table for other profilers' users, as they are written there.

use nix::sys::signal::Signal;
use regex::Regex;
use stackweave_tests::process::{Running, Scratch, wait_for};
use stackweave_tests::tools::{Line, checkout, has_root, java, tool, words, workload};

use crate::containers::{contained, public_stackweave};
use crate::shared;

struct Example {
    command: String,
    /// What the page shows of its output.
    shown: String,
}

fn page(name: &str) -> String {
    std::fs::read_to_string(checkout().join(name)).unwrap()
}

/// Each `$ COMMAND` of a section, with the lines that follow it in its block.
fn examples(section: &str) -> Vec<Example> {
    let pattern = Regex::new(r"(?m)^    \$ (.*)\n((?:    [^$\n].*\n)*)").unwrap();
    pattern.captures_iter(section).map(|found| Example { command: found[1].into(), shown: found[2].into() }).collect()
}

fn unshown(pattern: &str, text: &str) -> Vec<Example> {
    let pattern = Regex::new(pattern).unwrap();
    pattern.captures_iter(text).map(|found| Example { command: found[1].into(), shown: String::new() }).collect()
}

/// After how long a command that watches the service gets its Ctrl-C.
#[derive(Clone, Copy)]
enum Length {
    Brief,
    /// It has seen a whole pause.
    Long,
}

/// A user with stackweave and a JDK on `PATH`, in a directory with the examples.
struct Reader {
    scratch: Scratch,
}

impl Reader {
    fn new() -> Self {
        let scratch = Scratch::default();
        scratch.run(&words(&format!("cp -r {} .", checkout().join("examples").display())));
        scratch.write("App.java", r#"class App { public static void main(String[] a) throws Exception { Known.main(new String[] {"split", "0.3"}); } }"#);
        scratch.run(&words(&format!("{} -cp {} App.java", tool("jdk21/bin/javac"), workload(""))));
        Self { scratch }
    }

    fn shell(&self, command: &str) -> Line {
        let binary = public_stackweave().remove(0);
        let path = format!("{}:{}:/usr/bin:/bin", binary.trim_end_matches("/stackweave"), tool("jdk21/bin"));
        let shell = words(&format!("env PATH={path} CLASSPATH=.:{} bash -c", workload("")));
        [shell, vec![command.into()]].concat()
    }

    fn start_service(&self, wrap: impl FnOnce(Line) -> Line) -> Running {
        let mut service = self.scratch.ready(&wrap(java(21, "examples/Outage.java")));
        service.wait_to_say("requests");
        service
    }

    fn follow(&self, example: &Example, service: &Running, length: Length) {
        let command = example.command.replace("PID", &service.innermost().to_string());
        let mut run = self.scratch.start(&self.shell(&command));
        if Regex::new("^stackweave (record|top) .*PID").unwrap().is_match(&example.command) {
            wait_for("its start", || (!run.stdout().is_empty() || !run.stderr().is_empty()).then_some(()));
            match length {
                Length::Brief => service.wait_for_work(0.1),
                Length::Long => {
                    let goal = service.stdout().lines().count() + 2;
                    wait_for("the service's reports", || (service.stdout().lines().count() >= goal).then_some(()));
                }
            }
            run.signal(Signal::SIGINT);
        }
        let expected = if example.command.contains("--fail-above") { 3 } else { 0 };
        assert_eq!(run.wait().code(), Some(expected), "{run}");
        let output = run.stdout() + &run.stderr();
        for word in Regex::new(r"[A-Za-z][\w.$]{3,}").unwrap().find_iter(&example.shown) {
            assert!(output.contains(word.as_str()), "the page shows `{}`: {run}", word.as_str());
        }
    }
}

#[test]
fn each_recipe_gives_what_it_shows() {
    let _machine = shared();
    if !has_root() {
        return;
    }
    let (reader, recipes) = (Reader::new(), page("docs/recipes.md"));
    let service = reader.start_service(|line| line);
    for section in recipes.split("\n## ").skip(1) {
        let is_contained = section.starts_with("A container");
        let other = is_contained.then(|| reader.start_service(|line| contained("true", line)));
        assert!(!examples(section).is_empty(), "{section}");
        for example in examples(section) {
            reader.follow(&example, other.as_ref().unwrap_or(&service), Length::Long);
        }
    }
}

#[test]
fn the_readme_s_commands_and_those_for_other_profilers_users_run() {
    let _machine = shared();
    if !has_root() {
        return;
    }
    let reader = Reader::new();
    let service = reader.start_service(|line| line);
    reader.scratch.run(&reader.shell("stackweave record -o app.jfr -o before.pb.gz -o after.pb.gz -- java App"));
    let of_readme = unshown(r"(?m)^    ((?:stackweave|java) .*?)(?: +#.*)?$", &page("README.md"));
    let of_table = unshown(r"(?m)\| `((?:stackweave|java) [^`]*)` \|$", &page("docs/migrating.md"));
    assert!(of_readme.len() > 5 && of_table.len() > 5);
    // The whole machine is sampled only in the lab's guests.
    for example in of_readme.iter().chain(&of_table).filter(|example| !example.command.contains(" -a ")) {
        reader.follow(example, &service, Length::Brief);
    }
}
