//! What users install: from git, from the tarball and from the .deb.
//!
//! Tests start in the order of their names. These come before many that share the machine, which run while Cargo builds.

use stackweave_tests::process::Scratch;
use stackweave_tests::recording::{Recording, Stacks};
use stackweave_tests::tools::{checkout, dist, java, words, workload};

use crate::events::assert_near;
use crate::shared;

fn profiles_a_jvm(scratch: &Scratch, binary: &str) {
    scratch.run(
        &[words(&format!("{binary} record --java asgct -F 1000 -o a.folded --")), java(17, "Known split 0.5")].concat(),
    );
    assert!(Stacks(scratch.read("a.folded")).weight(r"^java;Known\.main.*sixty") > 20.0);
}

#[test]
fn cargo_install_from_git_gives_one_binary_that_does_it_all() {
    let _machine = shared();
    let (scratch, source) = (Scratch::default(), Scratch::default());
    let copy = format!(
        "set -e; git -C {0} ls-files -z --cached --others --exclude-standard | tar -C {0} --null --ignore-failed-read -T - -c | tar -x
         git init -q; git add -A; git -c user.name=test -c user.email=test@localhost commit -qm test",
        checkout().display()
    );
    source.run(&["sh".into(), "-c".into(), copy]);
    // The crates that the tests were built with are used again. This takes minutes, longer than a target may.
    let target = dist().ancestors().nth(2).unwrap().to_owned();
    let mut cargo = std::process::Command::new("cargo");
    cargo.args(words("install --quiet --locked --debug --config profile.dev.package.stackweave.opt-level=0 --config profile.agent.opt-level=0 --root . stackweave --git"));
    cargo
        .arg(format!("file://{}", source.dir().display()))
        .arg("--target-dir")
        .arg(target)
        .env_remove("STACKWEAVE_AGENT");
    assert!(cargo.current_dir(scratch.dir()).status().unwrap().success());
    drop(source);
    profiles_a_jvm(&scratch, &scratch.path("bin/stackweave").display().to_string());
}

#[test]
fn the_packages_work_and_need_no_more_than_glibc_2_17() {
    let _machine = shared();
    let scratch = Scratch::default();
    let deb = dist().with_file_name(format!("stackweave_{}_amd64.deb", env!("CARGO_PKG_VERSION")));
    scratch.run(&words(&format!("tar -xzf {}.tar.gz --strip-components 1", dist().display())));
    scratch.run(&words(&format!("ar x {} data.tar.gz", deb.display())));
    scratch.run(&words("tar -xzf data.tar.gz"));
    for root in [scratch.path("").display().to_string(), scratch.path("usr/").display().to_string()] {
        profiles_a_jvm(&scratch, &format!("{root}bin/stackweave"));
        for file in [
            "man/man1/stackweave-record.1.gz",
            "bash-completion/completions/stackweave",
            "doc/stackweave/THIRD-PARTY-LICENSES",
        ] {
            assert!(std::fs::metadata(format!("{root}share/{file}")).unwrap().len() > 500);
        }
    }
    scratch.run(&java(
        8,
        &format!(
            "-agentpath:{}=start,file=own.folded Known split 0.5",
            scratch.path("lib/stackweave/libstackweave_agent.so").display()
        ),
    ));
    assert!(scratch.read("own.folded").contains("Known.sixty"));
    let embedded = scratch
        .run(&words(&format!("{} agent-path --dir unpacked", scratch.path("bin/stackweave").display())))
        .stdout();
    for file in ["bin/stackweave", "lib/stackweave/libstackweave_agent.so", embedded.trim()] {
        let needs = scratch.run(&words(&format!("readelf --dynamic --version-info {file}"))).stdout();
        let minors = needs
            .split("GLIBC_2.")
            .skip(1)
            .map(|rest| rest.split(|c: char| !c.is_ascii_digit()).next().unwrap().parse::<u32>().unwrap());
        assert!(
            minors.max().unwrap() <= 17 && !needs.contains("libgcc_s") && !needs.contains("PATH)"),
            "{file}: {needs:.1500}"
        );
    }
}

#[test]
fn musl_loads_the_same_agent_and_its_hooks() {
    let (_machine, scratch) = (shared(), Scratch::default());
    let agent = dist().join("lib/stackweave/libstackweave_agent.so");
    let run = scratch.run(&words(&format!("{} {}", workload("musl_host"), agent.display())));
    assert!(run.stdout() == "status 0\n" && run.stderr().contains("the agent could not start"), "{run}");
    for program in ["musl_host", "musl_host-fixed"] {
        let stacks = Recording::launch("-e nativemem --live", vec![workload(program)]).stacks;
        assert_near(stacks.weight("leak;keep;malloc$"), 100.0 * 1024.0 * 1024.0, 0.15);
        assert_near(stacks.weight("leak;keep_cleared;"), 100.0 * 1024.0 * 1024.0, 0.15);
        stacks.assert_share(r"\[truncated\];leak", ..=0.0);
    }
}
