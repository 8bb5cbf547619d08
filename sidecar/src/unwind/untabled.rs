//! A step through code that has no unwind tables: JIT code, trampolines, assembly, musl.

use std::time::Duration;

use rustc_hash::FxHashMap;
use stackweave_limits::Cache;

use super::{Code, Rule, Surroundings};
use crate::core::arch::{Caller, Cursor, FP, SP, link};
use crate::core::model::{Address, FrameAddress, Memory, Stack, Stop, Timestamp};

/// Generated code is replaced without notice, so after this long what was learnt of it holds only if its bytes do.
const LIFETIME: Duration = Duration::from_millis(200);
/// More than any prologue or epilogue has.
const COMPARED_BYTES: usize = 64;
const MAX_GENERATED: usize = 1 << 13;
/// Generated code keeps a frame pointer, so only its first and last instructions need the trace.
const GENERATED_BUDGET: usize = 100;
const FILE_BUDGET: usize = 4000;
/// How far up its frame a function is thought to store its return address.
const MAX_BELOW_RECORD: u64 = 1024;

/// The caller of a frame that keeps a frame pointer.
pub fn frame_pointer_step(cursor: &Cursor, stack: &Stack<'_>) -> Result<Cursor, Stop> {
    match cursor.fp() {
        Some(fp) if fp >= cursor.sp() && fp % 8 == 0 => Caller::BY_FRAME_POINTER.apply(cursor, stack),
        _ => Err(Stop::NoCaller),
    }
}

pub struct UntabledStep {
    pub caller: Cursor,
    /// If so, the frame is whole, and its slots can be read.
    pub is_by_frame_pointer: bool,
}

/// What has been learnt at one pc of generated code.
#[derive(Default)]
struct Generated {
    callers: Vec<Caller>,
    /// `None` if they could not be read.
    bytes_ahead: Option<[u8; COMPARED_BYTES]>,
    valid_until: Timestamp,
}

impl Generated {
    fn callers(&mut self, cursor: &Cursor, around: &Surroundings<'_>) -> &[Caller] {
        if around.time >= self.valid_until {
            let mut bytes = [0; COMPARED_BYTES];
            let bytes_ahead = around.code.bytes().read(cursor.pc(), &mut bytes).map(|()| bytes);
            if bytes_ahead.is_none() || bytes_ahead != self.bytes_ahead {
                self.callers = cursor.arch().callers(around.code.bytes(), cursor, GENERATED_BUDGET);
            }
            self.bytes_ahead = bytes_ahead;
            self.valid_until = around.time + LIFETIME;
        }
        &self.callers
    }
}

/// What has been learnt of one process's code.
#[derive(Default)]
pub struct Untabled {
    generated: Cache<FrameAddress, Generated, MAX_GENERATED>,
    in_files: FxHashMap<FrameAddress, Vec<Caller>>,
    /// The distance from the stack pointer up to the frame pointer, by return address.
    frame_sizes: FxHashMap<Address, Option<i32>>,
    /// By a pc and the return address of its function's caller, those that the function itself may have.
    links: Cache<(Address, Address), Vec<Address>, MAX_GENERATED>,
}

impl Untabled {
    pub fn step(
        &mut self,
        cursor: &Cursor,
        stack: &Stack<'_>,
        around: &Surroundings<'_>,
    ) -> Result<UntabledStep, Stop> {
        let address = cursor.address();
        let callers = match around.code.at(address.inside()) {
            Some(Code::Generated) => {
                self.generated.get_or_insert_with(address, Generated::default).callers(cursor, around)
            }
            _ => self
                .in_files
                .entry(address)
                .or_insert_with(|| cursor.arch().callers(around.code.bytes(), cursor, FILE_BUDGET)),
        };
        let is_code = |caller: &Cursor| around.code.at(caller.pc().wrapping_sub(1)).is_some();
        for rule in callers.iter().filter(|rule| **rule != Caller::BY_FRAME_POINTER) {
            match rule.apply(cursor, stack) {
                Ok(caller) if is_code(&caller) => return Ok(UntabledStep { caller, is_by_frame_pointer: false }),
                Err(Stop::CopyEnded) => return Err(Stop::CopyEnded),
                _ => {}
            }
        }
        let mut caller = frame_pointer_step(cursor, stack)?;
        if cursor.arch().link_register().is_some() {
            self.correct_stack_pointer(&mut caller, around);
        }
        if is_code(&caller) { Ok(UntabledStep { caller, is_by_frame_pointer: true }) } else { Err(Stop::NoCaller) }
    }

    /// With a link register, a frame may have more above its record, as compiled regular expressions have the
    /// registers that they save (regexp-macro-assembler-arm64.cc). The caller's own frame pointer then tells its sp.
    fn correct_stack_pointer(&mut self, caller: &mut Cursor, around: &Surroundings<'_>) {
        if let Some(Code::File(Some(rule))) = around.code.at(caller.address().inside())
            && let Some(expected) = self.recover_frame_pointer(caller, &rule, around.code.bytes())
            && let Some(above_record @ ..MAX_BELOW_RECORD) = caller.fp().and_then(|fp| fp.checked_sub(expected))
        {
            caller.registers.set(SP, Some(caller.sp().wrapping_add(above_record)));
        }
    }

    /// The frame pointer of a function that has made a call, from the way in which its code leads up to that call.
    /// The kernel tells only the pc and the sp of a blocked thread.
    pub fn recover_frame_pointer(&mut self, cursor: &Cursor, rule: &Rule, code: &dyn Memory) -> Option<Address> {
        let size = self.frame_sizes.entry(cursor.pc()).or_insert_with(|| {
            let function = rule.function_around(cursor.address().inside());
            cursor.arch().frame_size_at_call(code, function, cursor.pc(), 5 * FILE_BUDGET)
        });
        size.map(|size| cursor.sp().wrapping_add_signed(size.into()))
    }

    /// The return address of a function that has not stored it. A word of the stack counts only if it is where the
    /// tables of a function that calls this one have their own.
    pub(super) fn recover_link(
        &mut self,
        cursor: &Cursor,
        rule: &Rule,
        stack: &Stack<'_>,
        around: &Surroundings<'_>,
    ) -> Option<Address> {
        let rule_at = |address| match around.code.at(address) {
            Some(Code::File(rule)) => rule,
            _ => None,
        };
        let function_at = |address| Some(rule_at(address)?.function_around(address));
        let search = link::Search { code: around.code.bytes(), memory: around.memory, function_at: &function_at };
        let sp = rule.frame_address(cursor, stack).ok()?;
        for slot in (sp..sp.saturating_add(MAX_BELOW_RECORD)).step_by(8) {
            let above = cursor.arch().without_signature(stack.word(slot).ok()?);
            if around.code.at(above).is_none() {
                continue;
            }
            let calls =
                self.links.get_or_insert_with((cursor.pc(), above), || search.return_addresses(cursor.pc(), above));
            let mut fitting = Vec::new();
            for &return_address in calls.iter() {
                let mut caller = cursor.at_return(return_address, sp, None);
                let Some(rule) = rule_at(caller.address().inside()) else { continue };
                // A frame that goes by its frame pointer has its record there.
                caller.registers.set(FP, Some(slot.wrapping_sub(8)));
                if rule.return_slot(&caller, stack) == Some(slot) {
                    fitting.push(return_address);
                }
            }
            if !fitting.is_empty() {
                return search.unambiguous(&fitting);
            }
        }
        None
    }
}
