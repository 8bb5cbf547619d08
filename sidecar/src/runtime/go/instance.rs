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
use crate::core::arch::Cursor;
use crate::core::model::{
    Address, Ask, Frame, Kind, Library, Memory, Pid, RawFrame, RuntimeFrame, RuntimeId, Stop, Tier,
};
use crate::core::runtime::{Durability, Findings, Host, Instance, PerfMapUse, Status};
use crate::core::unwind::{RuntimeUnwinder, Step, Surroundings, Walk};

const MAX_SITES: usize = 1 << 16;
/// No function has switched stacks within so many bytes, and each with a frame has set its frame pointer.
const PROLOGUE: u64 = 8;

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
        _ if !writes_sp => Role::Plain,
        "mcall" | "clone" => Role::Leaving,
        _ if name == "gogo" => Role::Leaving,
        "systemstack" => Role::Switching,
        "morestack" => Role::Growing,
        "asmcgocall" => Role::CallingC,
        "cgocallback" => Role::CalledByC,
        _ => Role::Moving,
    }
}

/// A word of either stack.
fn word(walk: &Walk<'_>, address: Address) -> Result<u64, Stop> {
    walk.stack.word(address).or_else(|stop| walk.around.segment_at(address).ok_or(stop)?.word(address))
}

/// The caller of a frame that has its `size` bytes from `sp` on. A frame keeps its caller's frame pointer at its top.
fn caller_of(walk: &Walk<'_>, sp: Address, size: u64) -> Result<Cursor, Stop> {
    let slot = sp.wrapping_add(size);
    let fp = if size == 0 { walk.cursor.fp() } else { word(walk, slot.wrapping_sub(8)).ok() };
    Ok(Cursor::caller(word(walk, slot)?, slot.wrapping_add(8), fp))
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
        Some(Site { frames, frame_size, is_in_prologue: linked - function.code.start < PROLOGUE, role })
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
        let slot = sp.wrapping_add(self.scheduler.as_ref().ok_or(Stop::Unwalkable)?.saved_by_call);
        let (depth, g) = (word(walk, slot.wrapping_sub(8))?, word(walk, slot)?);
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
        // Each twin starts with the address of the one before it.
        while self.own_sp.is_some_and(|passed| twin <= passed) {
            twin = Some(word(walk, twin)?).filter(|older| *older > twin).ok_or(Stop::Unwalkable)?;
        }
        Ok(twin)
    }

    /// The sp from which the frame's size counts, for one that has been interrupted while it may be switching stacks.
    fn sp_in_switch(&self, walk: &Walk<'_>, site: &Site) -> Result<Address, Stop> {
        let cursor = walk.cursor;
        if site.is_in_prologue || site.frame_size == 0 && self.is_on_goroutine(cursor.sp()) != Some(false) {
            return Ok(cursor.sp());
        }
        match cursor.fp() {
            Some(fp) if site.frame_size > 0 && fp != 0 => Ok(fp.wrapping_add(8).wrapping_sub(site.frame_size)),
            _ => Err(Stop::Unwalkable),
        }
    }

    fn caller(&mut self, walk: &Walk<'_>, site: &Site) -> Result<Step, Stop> {
        let cursor = walk.cursor;
        let is_on_goroutine = self.is_on_goroutine(cursor.sp()) == Some(true);
        let sp = match site.role {
            Role::Root => return Ok(Step::Root),
            Role::Plain | Role::Injected | Role::Scheduling => cursor.sp(),
            Role::Leaving | Role::Growing if is_on_goroutine && site.is_in_prologue => cursor.sp(),
            Role::Leaving => return Ok(Step::Root),
            Role::Growing if self.has_scheduled => return Ok(Step::Root),
            Role::Growing if is_on_goroutine => cursor.sp(),
            Role::Growing => {
                let (sp, pc) = self.goroutine_left_at()?;
                return Ok(Step::Caller(Cursor::caller(pc, sp, None)));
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
        Ok(Step::Caller(Cursor { interrupted: site.role == Role::Injected, ..caller }))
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
            walk.frames.push(RawFrame::Code(address));
            return walk.native_caller();
        };
        walk.frames.extend(site.frames.iter().copied().map(RawFrame::Runtime));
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
