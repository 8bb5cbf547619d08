//! The offsets that differ between releases, read off the runtime's own assembly (asm_*.s, sys_linux_*.s, tls_arm64.s).

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};

use super::table::{Function, Table};
use crate::core::arch::aarch64::{self, instruction as arm};
use crate::core::model::{Address, Arch, Memory};

const DECODED_BYTES: u64 = 256;

/// Where a thread keeps its present `g`, from its thread pointer.
#[derive(Clone, Copy)]
pub enum Slot {
    At(u64),
    /// In a library, the loader writes that offset to this address.
    ToldAt(Address),
}

pub struct Offsets {
    /// On aarch64 Go keeps it in a register, and here only for C code to give back.
    pub slot: Option<Slot>,
    /// Of `m.curg` and `m.vdsoSP`.
    pub goroutine: u64,
    pub vdso_sp: u64,
    /// Of `g.sched.lr`, where there is such a register.
    pub link: Option<u64>,
    /// From the sp of `asmcgocall` while C code runs: the goroutine's `g`, and how deep its stack was.
    pub saved_g: u64,
    pub saved_depth: u64,
    /// From the sp of `cgocallback`: that of the callback before it.
    pub outer_callback: u64,
    /// The address of the first thread's `g0`.
    pub first_stack: Option<Address>,
}

fn bytes(table: &Table, function: Option<Function>, bias: u64) -> Option<(Vec<u8>, Address)> {
    let code = function?.code;
    let bytes = table.image.bytes(code.start, code.end.checked_sub(code.start)?.min(DECODED_BYTES) as usize)?;
    Some((bytes, code.start.wrapping_add(bias)))
}

fn slot(code: &[Instruction]) -> Option<Slot> {
    let index = code.iter().position(|instruction| instruction.segment_prefix() == Register::FS)?;
    if code[index].memory_base() == Register::None {
        return Some(Slot::At(code[index].memory_displacement64()));
    }
    let setter = code[..index].iter().rfind(|earlier| earlier.op0_register() == code[index].memory_base())?;
    match setter.try_immediate(1) {
        Ok(offset) => Some(Slot::At(offset)),
        Err(_) => setter.is_ip_rel_memory_operand().then(|| Slot::ToldAt(setter.ip_rel_memory_address())),
    }
}

/// The offsets of the fields of the `m` that such instructions read. Both functions keep it in rbx.
fn fields_read(code: &[Instruction], mnemonic: Mnemonic) -> impl Iterator<Item = u64> {
    let is_such = move |instruction: &&Instruction| {
        let reads = mnemonic == Mnemonic::Cmp || instruction.op1_kind() == OpKind::Memory;
        instruction.mnemonic() == mnemonic && instruction.memory_base() == Register::RBX && reads
    };
    code.iter().filter(is_such).map(Instruction::memory_displacement64)
}

fn of_x86_64(table: &Table, bias: u64) -> Option<Offsets> {
    let instructions = |name| {
        let (bytes, start) = bytes(table, table.assembly_function(name), bias)?;
        Some(Decoder::with_ip(64, &bytes, start, DecoderOptions::NONE).into_iter().collect::<Vec<_>>())
    };
    let switch = instructions("runtime.systemstack")?;
    let saves_g = |instruction: &Instruction| {
        instruction.memory_base() == Register::RSP && instruction.op1_register() == Register::RDI
    };
    let saved_g = instructions("runtime.asmcgocall")?.into_iter().find(saves_g)?.memory_displacement64();
    let start = instructions("runtime.rt0_go").unwrap_or_default();
    let is_global =
        |instruction: &&Instruction| instruction.mnemonic() == Mnemonic::Lea && instruction.is_ip_rel_memory_operand();
    Some(Offsets {
        slot: Some(slot(&switch)?),
        // After `gsignal` and `vdsoPC`.
        goroutine: fields_read(&switch, Mnemonic::Cmp).nth(1)?,
        vdso_sp: fields_read(&instructions("runtime.nanotime1")?, Mnemonic::Mov).nth(1)?,
        link: None,
        saved_g,
        saved_depth: saved_g.wrapping_sub(8),
        outer_callback: 0,
        first_stack: start.iter().find(is_global).map(Instruction::ip_rel_memory_address),
    })
}

/// `load_g` has the offset in x27, as a constant or from the global offset table.
fn slot_on_aarch64(code: &[arm::Instruction]) -> Option<Slot> {
    let slot = |pair: &[arm::Instruction]| match *pair {
        [arm::Instruction::Add { to: 27, amount, .. }, arm::Instruction::SetLowBits { to: 27, bits }] => {
            Some(Slot::At(amount as u64 | u64::from(bits)))
        }
        [arm::Instruction::Add { to: 27, from: aarch64::ZERO, amount }, _] => Some(Slot::At(amount as u64)),
        [arm::Instruction::Page { to: 27, address }, arm::Instruction::Load([Some(27), _], access)] => {
            Some(Slot::ToldAt(address.wrapping_add_signed(access.offset?.into())))
        }
        _ => None,
    };
    code.windows(2).find_map(slot)
}

fn of_aarch64(table: &Table, bias: u64) -> Option<Offsets> {
    let instructions = |function| {
        let (bytes, start) = bytes(table, function, bias)?;
        Some(arm::all(&bytes, start).map(|(_, instruction)| instruction).collect::<Vec<_>>())
    };
    let field_read = |name, base, index| {
        let field = |instruction| match instruction {
            arm::Instruction::Load(_, access) if access.base == base => u64::try_from(access.offset?).ok(),
            _ => None,
        };
        instructions(table.assembly_function(name))?.into_iter().filter_map(field).nth(index)
    };
    // The function that has run out of stack passes its own return address in x3.
    let link =
        instructions(table.assembly_function("runtime.morestack"))?.into_iter().find_map(
            |instruction| match instruction {
                arm::Instruction::Store([Some(3), _], access) if access.base == 28 => {
                    u64::try_from(access.offset?).ok()
                }
                _ => None,
            },
        );
    let first_stack = |pair: &[arm::Instruction]| match *pair {
        [arm::Instruction::Page { to: 28, address }, arm::Instruction::Add { to: 28, from: 28, amount }] => {
            Some(address.wrapping_add_signed(amount.into()))
        }
        _ => None,
    };
    let start = instructions(table.function_named("runtime.rt0_go")).unwrap_or_default();
    Some(Offsets {
        slot: instructions(table.function_named("runtime.load_g")).and_then(|code| slot_on_aarch64(&code)),
        // After `gsignal` and `g0`, and after `vdsoPC`.
        goroutine: field_read("runtime.systemstack", 4, 2)?,
        vdso_sp: field_read("runtime.nanotime1", 21, 1)?,
        link,
        saved_g: 0,
        saved_depth: 8,
        outer_callback: 16,
        first_stack: start.windows(2).find_map(first_stack),
    })
}

impl Offsets {
    pub fn read(table: &Table, bias: u64) -> Option<Self> {
        match table.arch {
            Arch::X86_64 => of_x86_64(table, bias),
            Arch::Aarch64 => of_aarch64(table, bias),
        }
    }
}
