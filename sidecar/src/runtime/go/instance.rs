//! Walks and names the frames of one process's Go, as its runtime would (runtime/traceback.go), and goes on through the C
//! code that the runtime leaves out.

use std::rc::Rc;
use std::sync::Arc;

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;
use stackweave_limits::Cache;

use super::scheduler::{Scheduler, Stacks};
use super::table::Table;
use crate::core::advice::Advice;
use crate::core::arch::aarch64::instruction::{self, Instruction};
use crate::core::arch::{Cursor, aarch64, link};
use crate::core::model::{
    Address, Arch, Ask, Frame, Kind, Library, Memory, Pid, RawFrame, RuntimeFrame, RuntimeId, Stop, Tier,
};
use crate::core::runtime::{Durability, Findings, Host, Instance, PerfMapUse, Status};
use crate::core::unwind::{RuntimeUnwinder, Step, Surroundings, Walk};

const MAX_SITES: usize = 1 << 16;
/// No function has switched stacks within so many bytes, and each with a frame has set its frame pointer.
const PROLOGUE: u64 = 8;
const PROLOGUE_ON_ARM: u64 = 12;
/// The register in which a function that has run out of stack passes its own return address.
const LINK_WHILE_GROWING: aarch64::Register = 3;

/// What a function does that its table does not tell.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Plain,
    Root,
    /// A signal's handler has made it seem to be called, by an instruction that was about to run.
    Injected,
    /// From here on the thread may have taken up another goroutine.
    Scheduling,
    /// It has left the goroutine for good, as `mcall` does, or is about to jump into one.
    Leaving,
    /// These three run something on the thread's own stack, and come back.
    Switching,
    Growing,
    CallingC,
    /// It is on both stacks.
    CalledByC,
    /// It moves the sp in some other way, and keeps a frame pointer.
    Moving,
    /// C calls it, and on aarch64 its frame is not of Go's shape.
    Entering,
}

struct Site {
    frames: Vec<RuntimeFrame>,
    frame_size: u64,
    is_in_prologue: bool,
    role: Role,
}

pub struct GoInstance {
    id: RuntimeId,
    bias: u64,
    library: Arc<Library>,
    wants_lines: bool,
    table: Option<Table>,
    scheduler: Option<Scheduler>,
    ask: Option<Ask>,
    sites: Cache<Address, Option<Rc<Site>>, MAX_SITES>,
    /// A name and a file.
    functions: IndexSet<(u32, Option<u32>), FxBuildHasher>,
    notes: Vec<Advice>,
    /// Of the present walk.
    stacks: Stacks,
    has_scheduled: bool,
    /// How far the walk has come on the thread's own stack, if it has been there.
    own_sp: Option<Address>,
}

fn role(name: &str, is_top_frame: bool, writes_sp: bool) -> Role {
    match name.strip_prefix("runtime.").unwrap_or_default() {
        _ if is_top_frame => Role::Root,
        "sigreturn" | "sigreturn__sigaction" => Role::Root,
        "asyncPreempt" | "sigpanic" | "sigpanic0" | "debugCallV2" => Role::Injected,
        "goschedImpl" | "preemptPark" | "schedule" => Role::Scheduling,
        _ if name == "crosscall2" => Role::Entering,
        _ if !writes_sp => Role::Plain,
        "mcall" | "clone" => Role::Leaving,
        _ if name == "gogo" => Role::Leaving,
        "systemstack" => Role::Switching,
        "morestack" | "morestack_noctxt" => Role::Growing,
        "asmcgocall" => Role::CallingC,
        "cgocallback" => Role::CalledByC,
        _ => Role::Moving,
    }
}

/// A word of either stack.
fn word(walk: &Walk<'_>, address: Address) -> Result<u64, Stop> {
    walk.stack.word(address).or_else(|stop| walk.around.segment_at(address).ok_or(stop)?.word(address))
}

/// The caller of a frame that has its `size` bytes from `sp` on.
///
/// ```text
/// x86-64                              aarch64
/// | return address | sp + size        | ...            |
/// | caller's fp    |                  | return address | sp, unless the size is 0
/// | ...            | sp               | caller's fp    |
/// ```
fn caller_of(walk: &Walk<'_>, sp: Address, size: u64) -> Result<Cursor, Stop> {
    let (cursor, top) = (&walk.cursor, sp.wrapping_add(size));
    let (slot, caller_sp) = match cursor.arch().link_register() {
        Some(link) if size == 0 => {
            return Ok(cursor.at_return(cursor.registers.get(link).ok_or(Stop::NoCaller)?, sp, cursor.fp()));
        }
        Some(_) => (sp, top),
        None => (top, top.wrapping_add(8)),
    };
    let fp = if size == 0 { cursor.fp() } else { word(walk, slot.wrapping_sub(8)).ok() };
    Ok(cursor.at_return(word(walk, slot)?, caller_sp, fp))
}

/// For a frame that has none of its own yet, and has called or been interrupted all the same.
fn with_link(mut cursor: Cursor, return_address: Option<Address>) -> Cursor {
    if let Some(link) = cursor.arch().link_register() {
        cursor.registers.set(link, return_address);
    }
    cursor
}

/// What a signal has interrupted. Where calls set a register, its handler has pushed that (`pushCall` in signal_arm64.go).
fn before_injection(walk: &Walk<'_>, caller: Cursor) -> Cursor {
    let mut interrupted = caller;
    if caller.arch().link_register().is_some() {
        let pushed = word(walk, caller.sp()).ok();
        interrupted = with_link(caller.at_return(caller.pc(), caller.sp().wrapping_add(16), None), pushed);
    }
    Cursor { interrupted: true, ..interrupted }
}

impl GoInstance {
    pub fn new(host: &Host<'_>) -> Self {
        let table = Table::read(host.module);
        let scheduler = table.as_ref().and_then(|table| Scheduler::read(table, host.bias));
        let lacking = match &table {
            None => Some("the names and callers that only its own table has"),
            Some(_) if scheduler.is_none() => Some("its callers wherever it has switched stacks"),
            Some(table) if !table.knows_inlining() => Some("its inlined functions"),
            Some(_) => None,
        };
        let note = lacking.map(|lacking| {
            let cause =
                format!("the layout of the Go in {} is unknown, so it lacks {lacking}", host.module.library.name());
            Advice::new(cause, "build it with Go 1.18 to 1.27, or without -s and -w")
        });
        Self {
            id: host.id,
            bias: host.bias,
            library: host.module.library.clone(),
            wants_lines: host.preferences.lines,
            table,
            ask: scheduler.as_ref().map(Scheduler::ask),
            scheduler,
            sites: Cache::default(),
            functions: IndexSet::default(),
            notes: Vec::from_iter(note),
            stacks: Stacks::default(),
            has_scheduled: false,
            own_sp: None,
        }
    }

    fn read_site(&mut self, linked: Address) -> Option<Site> {
        let table = self.table.as_ref()?;
        let function = table.function_at(linked)?;
        let frame_size = table.frame_size(&function, linked)?.into();
        let mut frames = Vec::new();
        for call in table.calls(&function, linked)? {
            let (file, line) = if self.wants_lines { (call.file, call.line) } else { (None, 0) };
            let number = self.functions.insert_full((call.name, file)).0 as u32;
            frames.push(RuntimeFrame {
                runtime: self.id,
                function: number,
                position: line as i32,
                tier: Tier::Inlined,
            });
        }
        frames.last_mut()?.tier = Tier::Optimised;
        let role = role(&table.name_of(&function)?, table.is_top_frame(&function), table.writes_sp(&function));
        let prologue = if table.arch == Arch::Aarch64 { PROLOGUE_ON_ARM } else { PROLOGUE };
        Some(Site { frames, frame_size, is_in_prologue: linked - function.code.start < prologue, role })
    }

    fn site(&mut self, address: Address) -> Option<Rc<Site>> {
        if let Some(known) = self.sites.get(&address) {
            return known.clone();
        }
        let site = self.read_site(address.wrapping_sub(self.bias)).map(Rc::new);
        self.sites.insert(address, site.clone());
        site
    }

    fn is_on_goroutine(&self, sp: Address) -> Option<bool> {
        Some(self.stacks.goroutine.as_ref()?.stack.contains(&sp))
    }

    /// Where the goroutine was left, as its sp and its pc.
    fn goroutine_left_at(&self) -> Result<(Address, Address), Stop> {
        let parked = self.stacks.goroutine.as_ref().filter(|parked| parked.stack.contains(&parked.sp));
        parked.map(|parked| (parked.sp, parked.pc)).ok_or(Stop::Frozen)
    }

    /// Above the C code's frames stand how deep the goroutine's stack was, which may have moved since, and its `g`.
    /// Where no switch was needed, they are the old sp and 0.
    fn sp_before_c(&mut self, walk: &Walk<'_>) -> Result<Address, Stop> {
        let sp = walk.cursor.sp();
        let offsets = &self.scheduler.as_ref().ok_or(Stop::Unwalkable)?.offsets;
        let (depth, g) =
            (word(walk, sp.wrapping_add(offsets.saved_depth))?, word(walk, sp.wrapping_add(offsets.saved_g))?);
        if g == 0 {
            return Ok(depth);
        }
        self.own_sp = Some(sp);
        let goroutine =
            self.stacks.goroutine.as_ref().filter(|goroutine| goroutine.address == g).ok_or(Stop::Frozen)?;
        Ok(goroutine.stack.end.wrapping_sub(depth))
    }

    /// Of the twin that a callback's frame has on the thread's own stack. That of an outer callback lies just above where
    /// the call into C has started from.
    fn sp_of_callback(&self, walk: &Walk<'_>) -> Result<Address, Stop> {
        let newest = self.stacks.own.as_ref().ok_or(Stop::Frozen)?.sp;
        let mut twin = newest;
        let outer = self.scheduler.as_ref().ok_or(Stop::Unwalkable)?.offsets.outer_callback;
        while self.own_sp.is_some_and(|passed| twin <= passed) {
            twin = Some(word(walk, twin.wrapping_add(outer))?).filter(|older| *older > twin).ok_or(Stop::Unwalkable)?;
        }
        Ok(twin)
    }

    /// The sp from which the frame's size counts, for one that has been interrupted while it may be switching stacks.
    fn sp_in_switch(&self, walk: &Walk<'_>, site: &Site) -> Result<Address, Stop> {
        let cursor = walk.cursor;
        if site.is_in_prologue || site.frame_size == 0 && self.is_on_goroutine(cursor.sp()) != Some(false) {
            return Ok(cursor.sp());
        }
        if cursor.arch() == Arch::Aarch64 {
            return self.sp_in_switch_on_arm(walk, site);
        }
        match cursor.fp() {
            Some(fp) if site.frame_size > 0 && fp != 0 => Ok(fp.wrapping_add(8).wrapping_sub(site.frame_size)),
            _ => Err(Stop::Unwalkable),
        }
    }

    /// The fp points just below the frame, until the epilogue loads the caller's or a switch of stacks the thread's.
    fn sp_in_switch_on_arm(&self, walk: &Walk<'_>, site: &Site) -> Result<Address, Stop> {
        let cursor = walk.cursor;
        let pops_frame = match instruction::at(walk.around.code.bytes(), cursor.pc()) {
            Some(Instruction::Add { to: aarch64::STACK_POINTER, amount, .. }) => amount as u64 == site.frame_size,
            Some(Instruction::Load(_, access)) => access.base == aarch64::STACK_POINTER && access.advance > 0,
            _ => false,
        };
        if pops_frame || self.is_on_goroutine(cursor.sp()) == Some(true) {
            return Ok(cursor.sp());
        }
        let sp = cursor.fp().filter(|fp| *fp != 0 && site.frame_size > 0).ok_or(Stop::Unwalkable)?.wrapping_add(8);
        let is_credible = site.role == Role::Moving || self.goroutine_left_at().is_ok_and(|(left_at, _)| left_at == sp);
        if is_credible { Ok(sp) } else { Err(Stop::Unwalkable) }
    }

    /// Of a thread that was read while it was blocked in a function with no frame. That one's caller has its own on top.
    fn recover_link(&self, walk: &Walk<'_>) -> Option<Address> {
        let table = self.table.as_ref()?;
        let function_at = |address: Address| {
            let code = table.function_at(address.wrapping_sub(self.bias))?.code;
            Some(code.start.wrapping_add(self.bias)..code.end.wrapping_add(self.bias))
        };
        let search =
            link::Search { code: walk.around.code.bytes(), memory: walk.around.memory, function_at: &function_at };
        search.unambiguous(&search.return_addresses(walk.cursor.pc(), word(walk, walk.cursor.sp()).ok()?))
    }

    fn caller(&mut self, walk: &Walk<'_>, site: &Site) -> Result<Step, Stop> {
        let cursor = walk.cursor;
        let is_on_goroutine = self.is_on_goroutine(cursor.sp()) == Some(true);
        let sp = match site.role {
            Role::Root => return Ok(Step::Root),
            Role::Plain | Role::Injected | Role::Scheduling | Role::Entering => cursor.sp(),
            Role::Leaving | Role::Growing if is_on_goroutine && site.is_in_prologue => cursor.sp(),
            Role::Leaving => return Ok(Step::Root),
            Role::Growing if self.has_scheduled => return Ok(Step::Root),
            Role::Growing if is_on_goroutine => cursor.sp(),
            Role::Growing => {
                let (sp, pc) = self.goroutine_left_at()?;
                let link = self.stacks.goroutine.as_ref().and_then(|parked| parked.link);
                return Ok(Step::Caller(with_link(cursor.at_return(pc, sp, None), link)));
            }
            Role::CalledByC if is_on_goroutine => self.sp_of_callback(walk)?,
            Role::CalledByC if self.stacks.own.is_none() && !site.is_in_prologue => return Err(Stop::Frozen),
            Role::CalledByC => cursor.sp(),
            Role::Switching if !cursor.interrupted => self.goroutine_left_at()?.0,
            Role::CallingC if !cursor.interrupted => self.sp_before_c(walk)?,
            Role::Switching | Role::CallingC | Role::Moving => self.sp_in_switch(walk, site)?,
        };
        self.has_scheduled |= site.role == Role::Scheduling;
        let has_switched = sp.abs_diff(cursor.sp()) > site.frame_size + 64;
        let caller =
            caller_of(walk, sp, site.frame_size).map_err(|stop| if has_switched { Stop::Frozen } else { stop })?;
        Ok(Step::Caller(match site.role {
            Role::Injected => before_injection(walk, caller),
            Role::Growing => {
                with_link(caller, aarch64::slot(LINK_WHILE_GROWING).and_then(|slot| cursor.registers.get(slot)))
            }
            _ => caller,
        }))
    }
}

impl RuntimeUnwinder for GoInstance {
    fn begin(&mut self, around: &Surroundings<'_>) {
        self.stacks = self.scheduler.as_ref().map(|scheduler| scheduler.stacks(around.answers)).unwrap_or_default();
        self.has_scheduled = false;
        self.own_sp = None;
    }

    fn claims(&self, cursor: &Cursor, _: &Surroundings<'_>) -> bool {
        self.table.as_ref().is_some_and(|table| table.text.contains(&cursor.address().inside().wrapping_sub(self.bias)))
    }

    fn step(&mut self, walk: &mut Walk<'_>) -> Result<Step, Stop> {
        let address = walk.cursor.address();
        // Go's own linker puts C code among Go's.
        let Some(site) = self.site(address.inside()) else {
            return walk.native_step();
        };
        walk.frames.extend(site.frames.iter().copied().map(RawFrame::Runtime));
        if site.role == Role::Entering && walk.cursor.arch() == Arch::Aarch64 {
            return Ok(Step::Caller(walk.untabled.step(&walk.cursor, &walk.stack, walk.around)?.caller));
        }
        if let Some(link) = walk.cursor.arch().link_register()
            && site.frame_size == 0
            && walk.cursor.interrupted
            && walk.cursor.registers.get(link).is_none()
        {
            walk.cursor = with_link(walk.cursor, self.recover_link(walk));
        }
        self.caller(walk, &site)
    }
}

impl Instance for GoInstance {
    fn status(&self) -> Status {
        Status {
            engine: "go",
            is_ready: self.table.is_some(),
            generates_code: false,
            durability: Durability::Lasting,
            perf_map: PerfMapUse::Needless,
            cure_for_unnamed_code: None,
        }
    }

    fn ask(&self) -> Option<&Ask> {
        self.ask.as_ref()
    }

    fn first_thread_pointer(&self, _: Pid, memory: &dyn Memory) -> Option<Address> {
        self.scheduler.as_ref()?.first_thread_pointer(memory)
    }

    fn frame(&mut self, frame: RuntimeFrame) -> Option<Frame> {
        let (table, (name, file)) = (self.table.as_ref()?, *self.functions.get_index(frame.function as usize)?);
        Some(Frame {
            tier: frame.tier,
            file: file.and_then(|file| table.file(file)).unwrap_or_default(),
            line: frame.position as u32,
            library: Some(self.library.clone()),
            ..Frame::new(table.name(name)?, Kind::Native)
        })
    }

    fn findings(&mut self) -> Findings {
        Findings { notes: std::mem::take(&mut self.notes), ..Findings::default() }
    }
}
