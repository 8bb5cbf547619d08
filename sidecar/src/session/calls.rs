//! Opens the sources that watch calls: probes on functions, and hooks or probes on the allocator.

use std::path::PathBuf;

use anyhow::Result;

use super::options::{Options, Target};
use crate::core::advice::{Advice, refuse};
use crate::core::model::{Ask, Asks, Pid};
use crate::core::process::launch::Launch;
use crate::core::process::{Process, find};
use crate::core::runtime::Opened;
use crate::core::runtime::malloc::{HookAsks, Lobby, NativeMemory, uprobes};
use crate::core::source::exact::{Exact, MAX_STACK, Programs};
use crate::core::source::function_probes::{self, Finder, FunctionProbes, Tally};
use crate::core::source::{NativeMemoryProbe, Probes, Rate, Request, Scope};
use crate::core::symbol::functions::{KernelFunction, UserFunction};

/// All who copy what the runtimes ask for.
struct Copiers(Vec<Box<dyn Asks>>);

impl Asks for Copiers {
    fn set(&mut self, pid: Pid, thread: Option<Pid>, asks: &[Ask]) -> bool {
        let mut had_room = true;
        for copier in &mut self.0 {
            had_room &= copier.set(pid, thread, asks);
        }
        had_room
    }

    fn clear(&mut self, pid: Pid) {
        for copier in &mut self.0 {
            copier.clear(pid);
        }
    }
}

pub struct Calls<'a> {
    probes: &'a Probes,
    options: &'a Options,
    hooks: Option<NativeMemory>,
    /// For uprobes on an allocator, which are needed only if some target takes no hooks.
    for_allocators: Option<Result<Exact, Advice>>,
    program: Option<PathBuf>,
    lobby: Option<Lobby>,
}

impl<'a> Calls<'a> {
    pub fn new(probes: &'a Probes, options: &'a Options) -> Self {
        let takes_hooks = |word: &String| find::process(word).is_ok_and(NativeMemory::can_hook);
        let needs_uprobes = || matches!(&options.target, Target::Processes(words) if options.children || !words.iter().all(takes_hooks));
        let hooks = |probe| NativeMemory { probe, asks: HookAsks::default(), has_side_band: probes.has_perf() };
        let load = || {
            function_probes::check(false)?;
            Exact::load_programs(0, probes.stack_size.unwrap_or(MAX_STACK), Programs::ForProbesToo)
        };
        let for_allocators = (probes.native_memory.is_some() && needs_uprobes()).then(load);
        Self { probes, options, hooks: probes.native_memory.map(hooks), for_allocators, program: None, lobby: None }
    }

    /// `None` if nothing is copied with any sample.
    pub fn asks(&self) -> Option<Box<dyn Asks>> {
        let programs = self.probes.exact.iter().chain(self.for_allocators.iter().flatten());
        let mut copiers: Vec<Box<dyn Asks>> = programs.map(|exact| Box::new(exact.clone()) as Box<dyn Asks>).collect();
        copiers.extend(self.hooks.iter().map(|hooks| Box::new(hooks.asks.clone()) as Box<dyn Asks>));
        (!copiers.is_empty()).then(|| Box::new(Copiers(copiers)) as Box<dyn Asks>)
    }

    pub fn prepare(&mut self, command: &mut Launch) -> Result<()> {
        self.program = Some(command.program.clone());
        if let Some(hooks) = &self.hooks {
            self.lobby = Some(hooks.hook_command(command)?);
        }
        Ok(())
    }

    fn probe_allocator(&self, process: Process, probe: NativeMemoryProbe, opened: &mut Opened) -> Result<()> {
        let (pid, name) = (process.0, process.name().unwrap_or_default());
        let exact = match self.for_allocators.clone().unwrap_or_else(|| Err(Advice::fact("it has come too late"))) {
            Ok(exact) => exact,
            Err(Advice { cause, cure }) => refuse!(
                "the allocator of process {pid} ({name}) can be followed only by uprobes, and {cause}",
                "start it with `stackweave record -e nativemem -- COMMAND`; or {cure}"
            ),
        };
        let request = self.probes.calls_request(probe.probe, "nativemem", Rate::Period(probe.interval.into()));
        let finder = Box::new(uprobes::Allocator::new(self.options.detail.search.clone(), probe.is_live_only));
        let tally = if probe.is_live_only { Tally::Unfreed } else { Tally::All };
        let request = Request { exact: Some(exact), ..request };
        opened.sources.push(Box::new(FunctionProbes::open(request, finder, tally, Scope::Processes(vec![process]))?));
        opened.notes.push(uprobes::note_on_cost(process, probe.is_live_only));
        Ok(())
    }

    fn open_native_memory(&self, hooks: &NativeMemory, scope: &Scope, opened: &mut Opened) -> Result<()> {
        let processes = match scope {
            Scope::Processes(processes) => processes,
            Scope::FromExec(_) => return Ok(()),
            Scope::Cgroup(_) | Scope::All => {
                refuse!("-e nativemem does not serve -a and --cgroup", "name the processes with -p, or give a command")
            }
        };
        for process in processes {
            if NativeMemory::can_hook(*process) {
                hooks.hook_running(*process, opened)?;
            } else {
                self.probe_allocator(*process, hooks.probe, opened)?;
            }
        }
        Ok(())
    }

    pub fn open(&mut self, scope: &Scope, opened: &mut Opened) -> Result<()> {
        if let Some(hooks) = &self.hooks {
            opened.sources.extend(self.lobby.take().map(|lobby| hooks.follow_command(lobby, scope)));
            self.open_native_memory(hooks, scope, opened)?;
        }
        for probe in &self.probes.functions {
            let finder: Box<dyn Finder> = if probe.is_in_kernel {
                let symbols = std::fs::read_to_string("/proc/kallsyms").unwrap_or_default();
                Box::new(KernelFunction::new(&probe.function, &symbols)?)
            } else {
                Box::new(UserFunction::new(probe, self.options.detail.search.clone(), self.program.as_deref()))
            };
            let request = self.probes.calls_request(probe.probe, &probe.name, probe.rate);
            opened.sources.push(Box::new(FunctionProbes::open(request, finder, Tally::All, scope.clone())?));
        }
        Ok(())
    }
}
