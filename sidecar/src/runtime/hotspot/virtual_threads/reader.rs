//! A JVM that is open for looks at its unmounted threads, and what is said of one that cannot be.

use std::sync::Arc;

use super::layout::VirtualLayout;
use super::trace::FrozenStack;
use super::unmounted::{Look, Memo};
use crate::core::advice::Advice;
use crate::core::model::{Probe, Sample};
use crate::core::process::Process;
use crate::core::runtime::hotspot::threads::Threads;
use crate::core::runtime::hotspot::vm::Jvm;
use crate::core::source::{Event, Timed};

pub struct Reader {
    jvm: Jvm,
    threads: Threads,
    layout: VirtualLayout,
    memo: Memo,
}

pub enum Opening {
    Ready(Box<Reader>),
    /// It is starting, or its layout is unknown.
    NotYet,
    /// Its JDK has no virtual threads.
    Needless,
}

impl Reader {
    pub fn open(process: Process) -> Opening {
        Jvm::open(process).map_or(Opening::NotYet, Self::of)
    }

    pub fn of(jvm: Jvm) -> Opening {
        let Some(threads) = jvm.threads() else { return Opening::NotYet };
        if !threads.may_be_virtual() {
            return Opening::Needless;
        }
        match VirtualLayout::read(&threads, jvm.fresh()) {
            Some(layout) => Opening::Ready(Box::new(Self { jvm, threads, layout, memo: Memo::default() })),
            None => Opening::NotYet,
        }
    }

    pub fn has_had_threads(&self) -> bool {
        self.layout.has_had_threads(self.jvm.fresh())
    }

    /// Threads that follow each other in a set were started in that order, and as a rule lie side by side.
    pub fn expect_all_threads(&self) {
        self.jvm.fresh().cache_whole_pages();
    }

    /// `None` during a collection.
    pub fn look(&mut self) -> Option<Look<'_>> {
        self.memo.look(self.jvm.fresh(), &self.layout, &self.threads)
    }
}

pub fn unknown_layout(process: Process) -> Advice {
    let pid = process.0;
    Advice::new(
        format!("the JVM {pid} has virtual threads in a layout that is unknown, so unmounted ones are left out"),
        format!("`stackweave jcmd {pid} Thread.dump_to_file FILE` lists them"),
    )
}

/// For a JVM that could not be opened.
pub fn what_is_missed(process: Process) -> Option<Advice> {
    Jvm::open(process)?.has_virtual_threads().then(|| unknown_layout(process))
}

pub fn untracked() -> Advice {
    Advice::new(
        "the JVM does not list the virtual threads that no executor has started, so those are counted with no stack",
        "start it without -Djdk.trackAllThreads=false",
    )
}

pub fn sample(process: Process, probe: Probe, weight: u64, stack: Arc<FrozenStack>) -> Timed {
    Event::from(Sample { probe, pid: process.0, weight, trace: Some(stack), ..Sample::default() }).now()
}
