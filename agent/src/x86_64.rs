//! The registers of a signal's context on x86-64.

use stackweave_wire::record::REGISTERS;

pub const SP: usize = 7;
pub const IP: usize = 16;

/// In DWARF's numbering.
pub fn registers(context: &libc::ucontext_t) -> [u64; REGISTERS] {
    use libc::*;
    let order = [
        REG_RAX, REG_RDX, REG_RCX, REG_RBX, REG_RSI, REG_RDI, REG_RBP, REG_RSP, REG_R8, REG_R9, REG_R10, REG_R11,
        REG_R12, REG_R13, REG_R14, REG_R15, REG_RIP,
    ];
    order.map(|register| context.uc_mcontext.gregs.get(register as usize).map_or(0, |value| *value as u64))
}
