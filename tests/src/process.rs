//! Processes that a test has started. Each is ended, by its id, when the test lets go of it.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigHandler, Signal, kill, killpg, signal};
use nix::unistd::Pid;
use stackweave::target::Process;

const PATIENCE: Duration = Duration::from_secs(90);

/// Polls until there is something.
#[track_caller]
pub fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    // Under emulation all takes longer.
    let slowness = std::env::var("STACKWEAVE_SLOWNESS").map_or(1, |factor| factor.parse().expect("a number"));
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < slowness * PATIENCE, "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(2) + start.elapsed() / 200);
    }
}

/// With `STACKWEAVE_CAPTURE` set, a recording that names no capture gets that one.
fn with_chosen_capture(line: &[String]) -> Vec<String> {
    let mut line = line.to_vec();
    if let Ok(capture) = std::env::var("STACKWEAVE_CAPTURE")
        && let Some(at) = line.windows(2).position(|pair| pair[0].ends_with("/stackweave") && pair[1] == "record")
        && !line.iter().any(|word| word == "--capture")
    {
        line.insert(at + 2, format!("--capture={capture}"));
    }
    line
}

/// A directory that every user can write to.
pub struct Scratch(tempfile::TempDir);

impl Default for Scratch {
    fn default() -> Self {
        let dir = tempfile::tempdir().expect("a temporary directory");
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o1777)).expect("it is ours");
        Self(dir)
    }
}

impl Scratch {
    pub fn dir(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir().join(name)
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        String::from_utf8(fs::read(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))).expect("UTF-8")
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).expect("a writable directory");
    }

    pub fn names(&self) -> Vec<String> {
        let mut names: Vec<_> = fs::read_dir(self.dir())
            .expect("a directory")
            .flatten()
            .map(|entry| entry.file_name().display().to_string())
            .collect();
        names.sort();
        names
    }

    pub fn start(&self, line: &[String]) -> Running {
        let logs = Self::default();
        let log = |name| File::create(logs.path(name)).expect("a writable directory");
        let mut command = Command::new(&line[0]);
        command
            .args(&with_chosen_capture(line)[1..])
            .current_dir(self.dir())
            .stdin(Stdio::null())
            .stdout(log("out"))
            .stderr(log("err"))
            .process_group(0);
        // A shell ignores these in what it runs in the background, and they would stay ignored below us.
        // SAFETY: the closure only calls `signal`, which is safe after a fork.
        unsafe {
            command.pre_exec(|| {
                [Signal::SIGINT, Signal::SIGQUIT]
                    .into_iter()
                    .try_for_each(|own| Ok(signal(own, SigHandler::SigDfl).map(drop)?))
            });
        }
        Running {
            child: command.spawn().unwrap_or_else(|error| panic!("{line:?}: {error}")),
            logs,
            line: line.join(" "),
        }
    }

    /// Starts a workload, and waits until it says that it is ready.
    #[track_caller]
    pub fn ready(&self, line: &[String]) -> Running {
        let mut running = self.start(line);
        running.wait_to_say("ready");
        running
    }

    /// Runs a command that must succeed.
    #[track_caller]
    pub fn run(&self, line: &[String]) -> Running {
        let mut running = self.start(line);
        let status = running.wait();
        assert!(status.success(), "{status}: {running}");
        running
    }

    /// Runs a command that must fail with a cause and a cure, and without a panic.
    #[track_caller]
    pub fn refuses(&self, line: &[String], cause: &str) {
        let mut running = self.start(line);
        assert!(
            matches!(running.wait().code(), Some(1 | 2)) && running.stderr().contains(cause),
            "expected `{cause}`: {running}"
        );
    }
}

pub struct Running {
    child: Child,
    logs: Scratch,
    line: String,
}

impl std::fmt::Display for Running {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}\n{:.3000}\n{:.3000}", self.line, self.stdout(), self.stderr())
    }
}

impl Running {
    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    pub fn command(&self) -> &str {
        &self.line
    }

    /// The last of the processes below it, as under `unshare --fork`.
    pub fn innermost(&self) -> i32 {
        Process(self.pid()).family().last().map_or(self.pid(), |process| process.0)
    }

    fn log(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.logs.path(name)).unwrap_or_default()).into_owned()
    }

    pub fn stdout(&self) -> String {
        self.log("out")
    }

    pub fn stderr(&self) -> String {
        self.log("err")
    }

    /// The number after a word that it has printed, as in `rounds 42`.
    #[track_caller]
    pub fn number_after(&self, word: &str) -> f64 {
        let found = self.stdout().lines().find_map(|line| line.strip_prefix(word)?.trim().parse().ok());
        found.unwrap_or_else(|| panic!("no `{word}`: {self}"))
    }

    #[track_caller]
    pub fn wait_to_say(&mut self, text: &str) {
        let has_said = wait_for(text, || {
            let is_alive = self.is_alive();
            Some(self.stdout().contains(text) || self.stderr().contains(text)).filter(|said| *said || !is_alive)
        });
        assert!(has_said, "it ended without saying `{text}`: {self}");
    }

    pub fn is_alive(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    pub fn signal(&mut self, signal: Signal) {
        if self.is_alive() {
            let _ = kill(Pid::from_raw(self.pid()), signal);
        }
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for(&self.line, || self.child.try_wait().ok()?)
    }

    /// Waits until it has used so much more CPU time, which under load takes longer than on the clock.
    pub fn wait_for_work(&self, seconds: f64) {
        let goal = cpu_seconds(self.innermost()) + seconds;
        wait_for("work", || (cpu_seconds(self.innermost()) >= goal).then_some(()));
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let family = if self.is_alive() { Process(self.pid()).family() } else { vec![Process(self.pid())] };
        if self.is_alive() {
            let _ = killpg(Pid::from_raw(self.pid()), Signal::SIGKILL);
            let _ = self.child.wait();
        }
        for Process(pid) in family {
            [format!("/tmp/perf-{pid}.map"), format!("/tmp/.java_pid{pid}")]
                .iter()
                .for_each(|file| _ = fs::remove_file(file));
        }
    }
}

pub fn cpu_seconds(pid: i32) -> f64 {
    let clock = nix::time::clock_getcpuclockid(Pid::from_raw(pid)).and_then(nix::time::clock_gettime);
    clock.map_or(0.0, |time| Duration::from(time).as_secs_f64())
}

/// A line of `/proc/PID/status` in MB, such as `VmHWM`.
pub fn megabytes(pid: i32, field: &str) -> Option<f64> {
    let status = Process(pid).read("status").ok()?;
    Some(
        status.lines().find_map(|line| line.strip_prefix(field))?.split_whitespace().nth(1)?.parse::<f64>().ok()?
            / 1024.0,
    )
}

/// Seconds since a process started, or 0 once it is gone.
pub fn age(pid: i32) -> f64 {
    Process(pid).start_time().and_then(|start| start.elapsed().ok()).map_or(0.0, |age| age.as_secs_f64())
}
