//! The sidecar that an agent starts for its `start` option.

use anyhow::Result;
use stackweave_wire::control::EXIT_REFUSED;

use super::agent_options::Wishes;
use super::delivery::{Delivery, Destinations};
use crate::core::advice::Advice;
use crate::core::export;
use crate::core::model::Pid;
use crate::core::process::{Process, cgroup};
use crate::core::runtime::{self, hotspot};
use crate::core::session::{self, Options, Plan, SignalHandling, Target, ThisHost};

/// What a sidecar is expected to need.
const MEMORY_NEEDED: u64 = 100 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    pid: Pid,
    options: String,
}

fn prepare(arguments: &Arguments, wishes: Wishes) -> Result<(Options, Plan, Delivery)> {
    if let Some(hindrance) = wishes.hindrance {
        return Err(hindrance.into());
    }
    let mut options = Options { target: Target::Processes(vec![arguments.pid.to_string()]), ..wishes.options };
    options.runtimes = runtime::Settings::of(hotspot::Settings { is_started_by_agent: true, ..wishes.java });
    let plan = Plan::new(&options, &ThisHost)?;
    let keep = if options.window.is_some() { wishes.keep } else { None };
    let push = export::Push::new(&wishes.pushing)?;
    let delivery = Delivery::new(
        Destinations { outputs: wishes.outputs, style: wishes.style, summary: wishes.summary, keep, push },
        &mut options,
        &plan,
    )?;
    Ok((options, plan, delivery))
}

/// A JVM's files and sockets stay open across `exec`. Held here, they would never close.
fn close_inherited(options: &str) {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<i32> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for fd in open.into_iter().filter(|fd| *fd > 2 && !options.contains(&format!("/fd/{fd}"))) {
        // SAFETY: nothing in this process has opened a descriptor yet, so none of these has an owner.
        unsafe { libc::close(fd) };
    }
}

pub fn run(arguments: &Arguments) -> Result<u8> {
    close_inherited(&arguments.options);
    let wishes = match Wishes::parse(&arguments.options) {
        Ok(wishes) => wishes,
        Err(error) => {
            Advice::of(&error).print("stackweave: error");
            return Ok(EXIT_REFUSED as u8);
        }
    };
    for warning in &wishes.warnings {
        warning.print("stackweave: warning");
    }
    let (options, mut plan, mut delivery) = match prepare(arguments, wishes) {
        Ok(prepared) => prepared,
        Err(error) => {
            Advice::of(&error.context("the JVM runs on without a profile")).print("stackweave: error");
            return Ok(1);
        }
    };
    delivery.be_quiet();
    delivery.warns_early = true;
    for note in plan.notes.iter_mut().filter(|note| !note.cure.is_empty()) {
        let how = if nix::unistd::geteuid().is_root() { "on the host" } else { "as root" };
        note.cure = format!(
            "load the agent with no options, and run `stackweave record -p PID` {how}; or pass the option alluser"
        );
    }
    if let Some(room) = cgroup::memory_room(Process::current()).filter(|room| *room < 2 * MEMORY_NEEDED) {
        let cause = format!(
            "the sidecar shares the JVM's memory limit, of which {} MB are left, and may need {} MB",
            room >> 20,
            MEMORY_NEEDED >> 20
        );
        plan.notes.push(Advice::new(cause, "raise the limit, or run `stackweave record -p PID` from the host"));
    }
    // If memory runs out, the kernel is to end us and not the JVM.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    session::run(&options, &plan, SignalHandling::Install, &mut delivery)
}
