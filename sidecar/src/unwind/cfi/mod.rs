//! A step by DWARF's call frame information, from `.eh_frame` or `.debug_frame`.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use gimli::{
    BaseAddresses, CallFrameInstruction, CfaRule, CieOrFde, DebugFrame, EhFrame, EhFrameHdr, EndianSlice,
    EvaluationResult, LittleEndian, Location, RegisterRule, UnwindContext, UnwindExpression, UnwindSection, Value,
    Vendor,
};
use stackweave_limits::Cache;

use super::Step;
use crate::core::arch::{CALLEE_SAVED, Cursor, FP, IP, SP};
use crate::core::model::{Address, Arch, Registers, Stack, Stop};

type Slice<'a> = EndianSlice<'a, LittleEndian>;
type Fde<'a> = gimli::FrameDescriptionEntry<Slice<'a>>;

const MAX_CACHED_RULES: usize = 1 << 16;
/// For a register that is never known.
const NO_SLOT: u16 = u16::MAX;

#[derive(Debug)]
enum Place {
    /// A register plus an offset.
    Register(u16, i64),
    /// The canonical frame address plus an offset.
    Frame(i64),
    Expression(Box<[u8]>),
}

#[derive(Debug)]
enum Recovery {
    Lost,
    Is(Place),
    SavedAt(Place),
}

/// How to get from a frame at one address to its caller.
#[derive(Debug)]
pub struct Rule {
    frame_address: Place,
    /// Nearly every rule only has registers that were pushed. For each, the words from the frame's address to it, or 0.
    pushed: [i8; IP as usize + 1],
    /// A bit for each of those.
    pushed_mask: u32,
    others: Box<[(u16, Recovery)]>,
    is_root: bool,
    /// Whether the return address is still in the register in which the call has left it.
    pub(super) returns_by_link: bool,
    pub(super) is_signal_frame: bool,
    /// The function's extent, relative to the address that was looked up.
    pub function: Range<i64>,
}

/// The unwind tables of one file, by the addresses that it was linked for.
pub struct Tables {
    section: Vec<u8>,
    is_eh_frame: bool,
    bases: BaseAddresses,
    /// The start of each function and the offset of its entry, sorted.
    index: Vec<(u64, usize)>,
    rules: RefCell<Cache<u64, Option<Rc<Rule>>, MAX_CACHED_RULES>>,
    context: RefCell<UnwindContext<usize>>,
}

fn index_by_header(header: &[u8], bases: &BaseAddresses, section_address: u64) -> Option<Vec<(u64, usize)>> {
    let header = EhFrameHdr::new(header, LittleEndian).parse(bases, 8).ok()?;
    let (table, mut index) = (header.table()?, Vec::new());
    let mut rows = table.iter(bases);
    while let Some((start, entry)) = rows.next().ok()? {
        index.push((start.direct().ok()?, entry.direct().ok()?.checked_sub(section_address)? as usize));
    }
    Some(index)
}

fn index_by_reading<'a, S: UnwindSection<Slice<'a>>>(section: &S, bases: &BaseAddresses) -> Vec<(u64, usize)> {
    let (mut entries, mut index) = (section.entries(bases), Vec::new());
    while let Ok(Some(entry)) = entries.next() {
        if let CieOrFde::Fde(partial) = entry
            && let Ok(fde) = partial.parse(S::cie_from_offset)
        {
            index.push((fde.initial_address(), fde.offset()));
        }
    }
    index
}

impl Tables {
    /// `header` is `.eh_frame_hdr` with its address, with which the entries need not all be read.
    pub fn from_eh_frame(section: Vec<u8>, address: u64, header: Option<(&[u8], u64)>) -> Self {
        let bases = BaseAddresses::default().set_eh_frame(address).set_eh_frame_hdr(header.map_or(0, |(_, at)| at));
        let index = header.and_then(|(header, _)| index_by_header(header, &bases, address));
        let index = index.unwrap_or_else(|| index_by_reading(&EhFrame::new(&section, LittleEndian), &bases));
        Self::new(section, true, bases, index)
    }

    pub fn from_debug_frame(section: Vec<u8>) -> Self {
        let index = index_by_reading(&DebugFrame::new(&section, LittleEndian), &BaseAddresses::default());
        Self::new(section, false, BaseAddresses::default(), index)
    }

    fn new(section: Vec<u8>, is_eh_frame: bool, bases: BaseAddresses, mut index: Vec<(u64, usize)>) -> Self {
        index.sort_unstable();
        Self { section, is_eh_frame, bases, index, rules: RefCell::default(), context: RefCell::default() }
    }

    pub fn rule(&self, address: u64) -> Option<Rc<Rule>> {
        // It only lets the instruction be read that tells of a signed return address.
        const VENDOR: Vendor = Vendor::AArch64;
        let read = || {
            if self.is_eh_frame {
                let mut section = EhFrame::new(&self.section, LittleEndian);
                section.set_vendor(VENDOR);
                self.read_rule(&section, address)
            } else {
                let mut section = DebugFrame::new(&self.section, LittleEndian);
                section.set_vendor(VENDOR);
                self.read_rule(&section, address)
            }
        };
        self.rules.borrow_mut().get_or_insert_with(address, || read().map(Rc::new)).clone()
    }

    fn read_rule<'a, S: UnwindSection<Slice<'a>>>(&self, section: &S, address: u64) -> Option<Rule> {
        let (_, offset) = self.index[..self.index.partition_point(|(start, _)| *start <= address)].last()?;
        let fde: Fde<'a> = section.fde_from_offset(&self.bases, (*offset).into(), S::cie_from_offset).ok()?;
        let mut context = self.context.borrow_mut();
        let row = fde.unwind_info_for_address(section, &self.bases, &mut context, address).ok()?;
        let expression =
            |code: &UnwindExpression<usize>| Some(Place::Expression(code.get(section).ok()?.0.slice().into()));
        let return_column = fde.cie().return_address_register();
        let arch = Arch::of_return_column(return_column.0);
        let slot = |register: &gimli::Register| arch.slot(register.0).unwrap_or(NO_SLOT);
        let frame_address = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => Place::Register(slot(register), *offset),
            CfaRule::Expression(code) => expression(code)?,
        };
        let mut registers = Vec::new();
        for (register, rule) in row.registers().filter(|(register, _)| slot(register) != NO_SLOT) {
            let recovery = match rule {
                RegisterRule::SameValue => Recovery::Is(Place::Register(slot(register), 0)),
                RegisterRule::Offset(offset) => Recovery::SavedAt(Place::Frame(*offset)),
                RegisterRule::ValOffset(offset) => Recovery::Is(Place::Frame(*offset)),
                RegisterRule::Register(other) => Recovery::Is(Place::Register(slot(other), 0)),
                RegisterRule::Expression(code) => Recovery::SavedAt(expression(code)?),
                RegisterRule::ValExpression(code) => Recovery::Is(expression(code)?),
                _ => Recovery::Lost,
            };
            registers.push((if *register == return_column { IP } else { slot(register) }, recovery));
        }
        // `_start` and `clone` declare the return address undefined.
        let mut is_root = !registers.iter().any(|(register, how)| *register == IP && !matches!(how, Recovery::Lost));
        let mut returns_by_link = false;
        if is_root
            && let Some(link) = arch.link_register()
            && !self.declares_undefined(section, &fde, return_column)
        {
            registers.push((IP, Recovery::Is(Place::Register(link, 0))));
            is_root = false;
            returns_by_link = true;
        }
        let function =
            fde.initial_address().wrapping_sub(address) as i64..fde.end_address().wrapping_sub(address) as i64;
        let (mut pushed, mut pushed_mask) = ([0; IP as usize + 1], 0);
        registers.retain(|(register, recovery)| match recovery {
            Recovery::SavedAt(Place::Frame(offset @ -1024..0)) if offset % 8 == 0 => {
                pushed[usize::from(*register)] = (offset / 8) as i8;
                pushed_mask |= 1 << register;
                false
            }
            _ => true,
        });
        let (others, is_signal_frame) = (registers.into(), fde.is_signal_trampoline());
        Some(Rule { frame_address, pushed, pushed_mask, others, is_root, returns_by_link, is_signal_frame, function })
    }

    /// gimli's rows do not tell such a register from one that has no rule.
    fn declares_undefined<'a, S: UnwindSection<Slice<'a>>>(
        &self,
        section: &S,
        fde: &Fde<'a>,
        register: gimli::Register,
    ) -> bool {
        for mut instructions in [fde.cie().instructions(section, &self.bases), fde.instructions(section, &self.bases)] {
            while let Ok(Some(instruction)) = instructions.next() {
                if instruction == (CallFrameInstruction::Undefined { register }) {
                    return true;
                }
            }
        }
        false
    }
}

impl Place {
    fn value(&self, registers: &Registers, frame: Option<u64>, stack: &Stack<'_>) -> Result<u64, Stop> {
        match self {
            Self::Register(register, offset) => {
                registers.get(*register).map(|value| value.wrapping_add_signed(*offset))
            }
            Self::Frame(offset) => frame.map(|frame| frame.wrapping_add_signed(*offset)),
            Self::Expression(code) => return evaluate(code, registers, frame, stack),
        }
        .ok_or(Stop::NoCaller)
    }
}

fn evaluate(code: &[u8], registers: &Registers, frame: Option<u64>, stack: &Stack<'_>) -> Result<u64, Stop> {
    let encoding = gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 4 };
    let mut evaluation = gimli::Expression(Slice::new(code, LittleEndian)).evaluation(encoding);
    evaluation.set_max_iterations(100);
    if let Some(frame) = frame {
        evaluation.set_initial_value(frame);
    }
    let mut state = evaluation.evaluate();
    loop {
        state = match state.map_err(|_| Stop::NoCaller)? {
            EvaluationResult::Complete => break,
            EvaluationResult::RequiresRegister { register, .. } => {
                let value = registers.arch.slot(register.0).and_then(|slot| registers.get(slot));
                evaluation.resume_with_register(Value::Generic(value.ok_or(Stop::NoCaller)?))
            }
            EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                evaluation.resume_with_memory(Value::Generic(stack.word(address)?))
            }
            _ => return Err(Stop::NoCaller),
        };
    }
    match evaluation.as_result().first().map(|piece| &piece.location) {
        Some(Location::Address { address }) => Ok(*address),
        _ => Err(Stop::NoCaller),
    }
}

impl Rule {
    pub fn is_root(&self) -> bool {
        self.is_root
    }

    pub fn uses_frame_pointer(&self) -> bool {
        matches!(self.frame_address, Place::Register(FP, 16))
    }

    /// Whether its caller cannot be found without one, wherever in the frame that points.
    pub(super) fn goes_by_frame_pointer(&self) -> bool {
        matches!(self.frame_address, Place::Register(FP, _))
    }

    /// The register that it finds its frame by, if a call need not preserve that.
    pub(super) fn scratch_frame_register(&self) -> Option<u16> {
        match self.frame_address {
            Place::Register(register @ ..IP, _) if (CALLEE_SAVED | 1 << SP) >> register & 1 == 0 => Some(register),
            _ => None,
        }
    }

    /// The function's extent, for a rule that was looked up at `address`.
    pub(super) fn function_around(&self, address: Address) -> Range<Address> {
        address.wrapping_add_signed(self.function.start)..address.wrapping_add_signed(self.function.end)
    }

    /// The caller's sp.
    pub(super) fn frame_address(&self, cursor: &Cursor, stack: &Stack<'_>) -> Result<Address, Stop> {
        self.frame_address.value(&cursor.registers, None, stack)
    }

    /// Where the frame at the cursor has stored its return address.
    pub(super) fn return_slot(&self, cursor: &Cursor, stack: &Stack<'_>) -> Option<Address> {
        let words = Some(self.pushed[usize::from(IP)]).filter(|words| *words != 0);
        let far = self.others.iter().find_map(|other| match other {
            (IP, Recovery::SavedAt(Place::Frame(offset))) => Some(*offset),
            _ => None,
        });
        let offset = words.map(|words| 8 * i64::from(words)).or(far)?;
        Some(self.frame_address(cursor, stack).ok()?.wrapping_add_signed(offset))
    }

    pub fn step(&self, cursor: &Cursor, stack: &Stack<'_>) -> Result<Step, Stop> {
        if self.is_root {
            return Ok(Step::Root);
        }
        let own = &cursor.registers;
        let frame = self.frame_address(cursor, stack)?;
        let mut registers = own.only(CALLEE_SAVED);
        registers.set(SP, Some(frame));
        // An epilogue has popped it already. Compilers leave the rule in force until the return.
        let is_popped = |register, slot| slot < cursor.sp() && cursor.interrupted && register != IP;
        let return_address = |value| own.arch.without_signature(value);
        let mut set = |register, value: Result<u64, Stop>| {
            registers.set(register, if register == IP { Some(return_address(value?)) } else { value.ok() });
            Ok(())
        };
        let mut left = self.pushed_mask;
        while left != 0 {
            let register = left.trailing_zeros() as u16;
            left &= left - 1;
            let slot = frame.wrapping_add_signed(8 * i64::from(self.pushed[usize::from(register)]));
            if !is_popped(register, slot) {
                set(register, stack.word(slot))?;
            }
        }
        for (register, recovery) in &self.others {
            let value = match recovery {
                Recovery::Lost => Err(Stop::NoCaller),
                Recovery::Is(place) => place.value(own, Some(frame), stack),
                Recovery::SavedAt(place) => match place.value(own, Some(frame), stack) {
                    Ok(slot) if is_popped(*register, slot) => continue,
                    slot => slot.and_then(|slot| stack.word(slot)),
                },
            };
            set(*register, value)?;
        }
        Ok(Step::Caller(Cursor { registers, interrupted: self.is_signal_frame }))
    }
}

#[cfg(test)]
mod tests;
