//! Other users, namespaces and cgroups. Whatever matches by name or samples a cgroup stays inside one of our own.

use std::fs;
use std::path::PathBuf;

use stackweave::target::{Process, cgroup};
use stackweave_tests::process::{Scratch, wait_for};
use stackweave_tests::recording::{OUTPUTS, Recording, Stacks};
use stackweave_tests::tools::{Line, as_nobody, has_root, java, stackweave, words, workload};

use crate::{JAVA_SPLIT, JAVA_TO_KERNEL, PRECISE, shared};

/// Runs `set_up` in new pid, mount and network namespaces, and then the command.
pub fn contained(set_up: &str, line: Line) -> Line {
    let script = format!("set -e; {set_up}; exec {}", line.join(" "));
    [words("unshare --pid --mount --net --fork --kill-child --mount-proc sh -c"), vec![script]].concat()
}

/// A copy that `nobody` can run, and that a new /tmp does not hide, wherever the checkout is.
pub fn public_stackweave() -> Line {
    vec![crate::java::agent().replace("-agentpath:", "").replace("libstackweave_agent.so", "stackweave")]
}

/// A cgroup that is removed again.
pub struct Group(pub PathBuf);

impl Group {
    pub fn new(name: &str) -> Self {
        let dir = cgroup::of(Process::current())
            .expect("a cgroup hierarchy")
            .join(format!("stackweave-{}-{name}", std::process::id()));
        fs::create_dir(&dir).unwrap();
        Self(dir)
    }

    /// One with a memory controller, and the names of its files for the usage and the limit.
    pub fn for_memory(name: &str) -> Option<(Self, [&'static str; 2])> {
        let groups = Process::current().read("cgroup").unwrap();
        let (parent, files) = match groups.lines().find_map(|line| line.split_once(":memory:")) {
            Some((_, own)) => {
                (format!("/sys/fs/cgroup/memory{own}"), ["memory.usage_in_bytes", "memory.limit_in_bytes"])
            }
            // A cgroup with processes cannot hand the controller down, so the new one is a sibling of ours.
            None => (format!("{}/..", cgroup::of(Process::current())?.display()), ["memory.current", "memory.max"]),
        };
        let dir = PathBuf::from(parent).join(format!("stackweave-{}-{name}", std::process::id()));
        let group = fs::create_dir(&dir).ok().map(|()| Self(dir))?;
        group.0.join(files[1]).exists().then_some((group, files))
    }

    pub fn running(&self, script: &str) -> Line {
        vec!["sh".into(), "-c".into(), format!("echo $$ >{}/cgroup.procs; {script}", self.0.display())]
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        wait_for("an empty cgroup", || fs::remove_dir(&self.0).ok());
    }
}

const NO_EXEC: &str = "cd /; mount -t tmpfs -o noexec,mode=1777 none /tmp";

#[test]
fn root_reaches_nobody_s_jvm_in_a_container_and_leaves_nothing() {
    let _machine = shared();
    // In the second, /tmp is the only place that the JVM can write to.
    let locked = format!(
        "{NO_EXEC}; mount -t tmpfs -o ro none /dev/shm; mount --bind /var/tmp /var/tmp; mount -o remount,ro,bind /var/tmp"
    );
    for (jdk, set_up) in
        [(8, NO_EXEC), (11, &locked), (17, NO_EXEC), (21, &locked), (25, NO_EXEC)].into_iter().filter(|_| has_root())
    {
        let start = |case| {
            Scratch::default().ready(&contained(set_up, as_nobody(java(jdk, &format!("{PRECISE} Known {case} 600")))))
        };
        let jvm = start("split");
        Recording::of_work(&jvm, "--java asgct -F 8000", 0.8).stacks.assert_split(JAVA_SPLIT);
        let inside = Process(jvm.innermost());
        let left: Vec<_> = fs::read_dir(inside.path("root/tmp"))
            .unwrap()
            .flatten()
            .map(|entry| entry.file_name().display().to_string())
            .collect();
        assert!(left.iter().all(|name| name == ".java_pid1" || name == "perf-1.map"), "{left:?}");
        assert!(!inside.read("mounts").unwrap().contains(".stackweave"));
        Scratch::default().run(&stackweave(&format!("perfmap {}", inside.0)));
        for map in [inside.path("root/tmp/perf-1.map"), format!("/tmp/perf-{}.map", inside.0).into()] {
            assert!(fs::read_to_string(map).unwrap().contains("Known"));
        }
        drop(jvm);
        let kernel =
            Recording::of_work(&start("kernel"), "--java asgct -F 2000 --threads", 0.4).stacks.only("read_zero");
        kernel.assert_share(&format!(r"\[main tid=\d\d+\];.*{JAVA_TO_KERNEL}"), 98.0..);
    }
}

#[test]
fn a_user_namespace_and_a_chroot_are_no_obstacle() {
    let _machine = shared();
    if has_root() {
        let scratch = Scratch::default();
        let chroot = format!("mount --rbind / {0}; mount -t tmpfs none {0}/tmp", scratch.dir().display());
        let in_chroot = contained(
            &chroot,
            [words(&format!("chroot {}", scratch.dir().display())), java(17, "Known split 600")].concat(),
        );
        let in_user_namespace = as_nobody(
            [
                words("unshare --user --map-root-user --pid --mount --fork --kill-child --mount-proc"),
                contained("mount -t tmpfs none /tmp; cd /", java(17, "Known split 600")),
            ]
            .concat(),
        );
        for line in [in_chroot, in_user_namespace] {
            Recording::of_work(&scratch.ready(&line), "--java asgct -F 2000", 0.4)
                .stacks
                .assert_share(r"Known\.main_\[j\];.*Known\.sixty", 30.0..);
        }
    }
}

#[test]
fn an_ordinary_user_gets_user_stacks_of_its_own_jvm_only() {
    let _machine = shared();
    if has_root() {
        let scratch = Scratch::default();
        let jvm = scratch.ready(&as_nobody(java(21, "Known split 600")));
        for engine in ["asgct", "vm"] {
            let recording =
                Recording::of_work_by(as_nobody(public_stackweave()), &jvm, &format!("--java {engine} -F 5000"), 1.3);
            recording.stacks.assert_split(JAVA_SPLIT);
            assert_eq!(
                recording.stacks.weight(r"_\[k\]") == 0.0,
                recording.run.stderr().contains("the kernel's frames"),
                "{}",
                recording.run
            );
        }
        let waits = Recording::of_work_by(as_nobody(public_stackweave()), &jvm, "-e offcpu", 0.5).stacks;
        assert!(waits.weight("stackweave_agent::") > 0.0 && waits.weight("libstackweave_agent") == 0.0, "{}", waits.0);
        let mut roots = scratch.ready(&java(21, "Known blocked 600"));
        scratch.refuses(
            &as_nobody([public_stackweave(), words(&format!("record -o - -p {}", roots.pid()))].concat()),
            "no permission",
        );
        assert!(roots.is_alive());
    }
}

#[test]
fn the_agent_answers_no_other_user_even_with_its_secret() {
    use stackweave::target::{Status, as_user};
    use stackweave_wire::control::{Hello, Purpose, encode};
    let _machine = shared();
    if has_root() {
        use nix::sys::socket::{self, AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr};
        use std::os::fd::AsRawFd;
        let jvm = Scratch::default().ready(&java(21, &format!("{} Known blocked 600", crate::java::agent())));
        let beacon = stackweave::sample::link::beacon(Process(jvm.pid())).unwrap();
        let is_answered = |uid, secret| {
            let (map, socket) = (
                tempfile::tempfile().unwrap(),
                socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None).unwrap(),
            );
            let address = UnixAddr::new_abstract(beacon.socket_name().as_bytes()).unwrap();
            as_user(&Status { uid, gid: uid, ..Status::default() }, || {
                Ok(socket::connect(socket.as_raw_fd(), &address)?)
            })
            .unwrap();
            let hello = encode(&Hello { secret, purpose: Purpose::PerfMap(Default::default()) });
            let _ = socket::sendmsg::<()>(
                socket.as_raw_fd(),
                &[std::io::IoSlice::new(&hello)],
                &[ControlMessage::ScmRights(&[map.as_raw_fd()])],
                MsgFlags::MSG_NOSIGNAL,
                None,
            );
            matches!(socket::recv(socket.as_raw_fd(), &mut [0; 64], MsgFlags::empty()), Ok(1..))
        };
        assert_eq!(
            [is_answered(65534, beacon.secret), is_answered(0, !beacon.secret), is_answered(0, beacon.secret)],
            [false, false, true]
        );
    }
}

#[test]
fn where_the_agent_cannot_come_the_walker_does() {
    let _machine = shared();
    let hide = "cd /; mount -t tmpfs none /tmp";
    for (set_up, cause) in
        [("cd /; mount -t tmpfs -o ro none /tmp", "read-only /tmp"), (hide, "could not load the agent")]
            .into_iter()
            .filter(|_| has_root())
    {
        let scratch = Scratch::default();
        // The second JVM lets no library load, as with a libc that is too old.
        scratch.write("deny.c", "#define _GNU_SOURCE\n#include <dlfcn.h>\n#include <string.h>\nvoid *dlopen(const char *f, int m) { return ((void *(*)(const char *, int))dlsym(RTLD_NEXT, \"dlopen\"))(f && strstr(f, \"_agent\") ? \"/none.so\" : f, m); }");
        scratch.run(&words(&format!("cc -shared -fPIC deny.c -o {}", workload("libdeny.so"))));
        let mut jvm = scratch.ready(&contained(
            set_up,
            [words(&format!("env LD_PRELOAD={}", workload("libdeny.so"))), java(21, "Known split 600")].concat(),
        ));
        scratch.refuses(&stackweave(&format!("record -o - --java asgct -p {}", jvm.innermost())), cause);
        let recording = Recording::of_work(&jvm, "--capture perf -F 1000", 0.4);
        recording.stacks.assert_share(r"Known\.main.*Known\.sixty", 30.0..);
        recording.assert_says("engine vm");
        assert!(jvm.is_alive());
    }
}

#[test]
fn names_and_all_find_the_jvms_of_a_namespace() {
    let _machine = shared();
    if has_root() {
        let (scratch, program) = (Scratch::default(), public_stackweave().join(" "));
        let start = |class: &str| {
            format!(
                "{} >{class} & until grep -q ready {class}; do sleep 0.02; done",
                java(17, &format!("{class} blocked 600")).join(" ").replace("Events blocked", "Events select")
            )
        };
        let script = format!(
            "mount -t tmpfs none /tmp; cd /tmp; {}; {}; {program} perfmap --all; {program} dump -p Known; ! {program} dump -p java",
            start("Known"),
            start("Events")
        );
        let run = scratch.run(&contained(&script, words("true")));
        assert_eq!(run.stdout().matches("/tmp/perf-").count(), 2, "{run}");
        assert!(run.stdout().contains("parkForever") && run.stderr().contains("2 processes match `java`"), "{run}");
    }
}

#[test]
fn the_capabilities_of_the_systemd_unit_are_enough() {
    let _machine = shared();
    if has_root() {
        let (scratch, group) = (Scratch::default(), Group::new("unit"));
        let unit = fs::read_to_string(stackweave_tests::tools::checkout().join("examples/deploy/stackweave@.service"))
            .unwrap();
        let granted = unit
            .lines()
            .find_map(|line| line.strip_prefix("AmbientCapabilities="))
            .unwrap()
            .replace("CAP_", "+")
            .replace(' ', ",")
            .to_lowercase();
        let _jvm = scratch.ready(&group.running(&format!("exec {}", java(21, "Known kernel 600").join(" "))));
        let user = words(&format!(
            "setpriv --reuid=65534 --regid=65534 --clear-groups --inh-caps={granted} --ambient-caps={granted}"
        ));
        let record = words(&format!("record {OUTPUTS} -F 1000 -d 1 --cgroup {}", group.0.display()));
        let recording = Recording::of(&[user, public_stackweave(), record].concat());
        recording.stacks.only("read_zero").assert_share(JAVA_TO_KERNEL, 90.0..);
        assert_eq!(recording.summary["capture"], "bpf");
    }
}

#[test]
fn a_cgroup_is_sampled_with_its_briefest_processes_and_no_others() {
    let _machine = shared();
    if has_root() {
        let (scratch, group) = (Scratch::default(), Group::new("brief"));
        let _outsider = scratch.ready(&words(&format!("{} switches 600", workload("waits"))));
        let mut run = scratch.start(&stackweave(&format!("record {OUTPUTS} -F 1000 --cgroup {}", group.0.display())));
        run.wait_to_say("recording");
        scratch.run(&group.running(&format!(
            "for i in $(seq 60); do {} 0.005; done; {}",
            workload("known"),
            java(17, "Known split 0.5").join(" ")
        )));
        run.signal(nix::sys::signal::Signal::SIGINT);
        run.wait();
        let stacks: Stacks = Recording::from(&scratch, run).stacks;
        stacks.only("shop::spin").assert_share("^known;_start;.*main;shop::", 99.0..);
        assert!(
            stacks.weight("shop::spin") > 60.0
                && stacks.weight(r"Known\.main.*sixty") > 30.0
                && stacks.weight("^waits") == 0.0,
            "{}",
            stacks.0
        );
    }
}

#[test]
fn a_cgroup_s_processes_wait_for_nothing_once_they_have_ended() {
    let _machine = shared();
    if has_root() {
        let (scratch, group) = (Scratch::default(), Group::new("ended"));
        let mut run = scratch.start(&stackweave(&format!("record {OUTPUTS} -e offcpu --cgroup {}", group.0.display())));
        run.wait_to_say("recording");
        scratch.run(&group.running("for i in $(seq 50); do /bin/true; done; sleep 2"));
        run.signal(nix::sys::signal::Signal::SIGINT);
        run.wait();
        let stacks = Recording::from(&scratch, run).stacks;
        assert!(stacks.weight("^sleep;") > 1.9e6 && stacks.weight("^true;.*do_exit") < 2e6, "{}", stacks.0);
    }
}

#[test]
fn several_events_share_an_ordinary_user_s_locked_memory() {
    // The allowance is the user's, and other tests run as `nobody` too.
    let _machine = crate::alone();
    if has_root() {
        let record = words(&format!("record {OUTPUTS} -e wall -- {} blocked 0.5", workload("waits")));
        let line = [words("prlimit --memlock=65536"), as_nobody([public_stackweave(), record].concat())].concat();
        assert!(Recording::of(&line).stacks.weight("sleep60") > 1e5);
    }
}
