//! Native memory: the calls of a process's allocator, by their bytes.
//!
//! | Target | Way | A call that is not sampled costs |
//! |---|---|---|
//! | a command, and all that it starts | the agent's library is preloaded, and hooks the calls | a few nanoseconds |
//! | a running JVM | the agent is attached, and does the same | the same |
//! | any other running process | [`uprobes`] | microseconds |

mod absentees;
mod asks;
mod blocks;
mod client;
mod launch;
mod source;
mod trace;
pub mod uprobes;

use std::time::Duration;

use anyhow::Result;
use stackweave_wire::malloc::{Channel, Settings};

use self::absentees::Absentees;
pub use self::asks::HookAsks;
use self::client::Client;
pub use self::launch::Lobby;
use self::source::Hooks;
use super::Opened;
use super::hotspot::agent::link::{self, Link};
use super::hotspot::{Jvm, attach, deliver};
use crate::core::advice::refuse;
use crate::core::process::Process;
use crate::core::process::launch::Launch;
use crate::core::source::{NativeMemoryProbe, PerCpu, Request, Scope, Source};

/// At this interval, a thread that asks for 500 GB a second is within its share of samples.
const LONGEST_INTERVAL: u64 = 256 << 20;
/// The agent goes through the imports of every library before it answers.
const HOOK_WAIT: Duration = Duration::from_secs(10);

/// What the hooked processes of a recording have in common.
#[derive(Clone)]
pub struct NativeMemory {
    pub probe: NativeMemoryProbe,
    pub asks: HookAsks,
    /// Whether perf's records tell what the processes map. Otherwise the hooks have to.
    pub has_side_band: bool,
}

impl NativeMemory {
    fn settings(&self) -> Settings {
        let interval = self.probe.interval.into();
        Settings {
            interval,
            longest_interval: if self.probe.may_thin_out { LONGEST_INTERVAL } else { interval },
            follows_frees: self.probe.is_live_only.into(),
        }
    }

    pub fn hook_command(&self, command: &mut Launch) -> Result<Lobby> {
        launch::prepare(command, self.settings())
    }

    /// For a command that has been hooked, and is about to run.
    pub fn follow_command(&self, lobby: Lobby, scope: &Scope) -> Box<dyn Source> {
        let mut hooks = Hooks::new(self.probe, self.asks.clone(), self.has_side_band, Some(lobby), Vec::new());
        hooks.absentees = PerCpu::open(Request::for_side_band(), scope.clone()).ok().map(Absentees::new);
        Box::new(hooks)
    }

    /// Whether a running process has a way to take hooks in.
    pub fn can_hook(process: Process) -> bool {
        Jvm::is_in(process)
    }

    pub fn hook_running(&self, process: Process, opened: &mut Opened) -> Result<()> {
        let fitting = || link::beacon(process).filter(|beacon| beacon.version == stackweave_wire::VERSION);
        if fitting().is_none() {
            attach::check_memory(process)?;
            opened.notes.extend(deliver::lasting_cost(process));
            deliver::load(process)?;
        }
        let Some(beacon) = fitting() else {
            let pid = process.0;
            refuse!("the agent did not start in the JVM {pid}", "its stderr may say why")
        };
        let file = Channel::create_file()?;
        let link = Link::hook_allocator(process, beacon, self.settings(), &file, HOOK_WAIT)?;
        let client = Client::new(process, &file, Some(link), self.probe, &self.asks)?;
        let hooks = Hooks::new(self.probe, self.asks.clone(), self.has_side_band, None, vec![client]);
        opened.sources.push(Box::new(hooks));
        Ok(())
    }
}
