//! aarch64.

use stackweave_wire::record::REGISTERS;

pub const SHORTEST_INSTRUCTION: u64 = 4;

/// In the slots that the sidecar's `arch::aarch64` gives them.
pub fn registers(context: &libc::ucontext_t) -> [u64; REGISTERS] {
    let libc::mcontext_t { regs: x, sp, pc, .. } = context.uc_mcontext;
    [x[30], x[3], x[8], x[19], x[9], x[12], x[29], sp, x[13], x[16], x[17], x[1], x[20], x[21], x[28], x[22], pc]
}

/// A program cannot turn alignment checks on here.
pub fn allow_misalignment() {}

/// Whether a handler's last arguments are the kernel's frame, just above its `local`. A library that puts the handler back
/// with `signal` drops `SA_SIGINFO`, and they are then any two registers (`setup_rt_frame` in arch/arm64/kernel/signal.c).
pub fn has_arguments(info: usize, context: usize, local: usize) -> bool {
    info.wrapping_sub(local) < size_of::<libc::ucontext_t>() && context == info + size_of::<libc::siginfo_t>()
}

/// The registers at this very place, as far as a call preserves them.
#[inline(always)]
pub fn present_registers() -> [u64; REGISTERS] {
    let mut registers = [0; REGISTERS];
    // SAFETY: it writes only inside the array. It takes x30, so the function has stored its return address.
    unsafe {
        std::arch::asm!(
            "str x19, [x0, #3 * 8]",
            "mov x30, sp",
            "stp x29, x30, [x0, #6 * 8]",
            "stp x20, x21, [x0, #12 * 8]",
            "stp x28, x22, [x0, #14 * 8]",
            "adr x30, .",
            "str x30, [x0, #16 * 8]",
            in("x0") &raw mut registers,
            out("x30") _,
            options(nostack, preserves_flags),
        );
    }
    registers
}

#[inline(always)]
pub fn thread_pointer() -> u64 {
    let pointer;
    // SAFETY: any thread may read the register.
    unsafe { std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, preserves_flags, pure, nomem)) };
    pointer
}

/// The relocations that bind a call, a pointer in the GOT, and one in data.
pub const JUMP_SLOT: u32 = 1026;
pub const GLOBAL_DATA: u32 = 1025;
pub const ABSOLUTE: u32 = 257;

/// Defines a function that passes its two arguments and its return address to `$choose`, and then jumps to what that returns. The callee so
/// gets the return address of our caller, by which the dynamic linker tells who is asking. A jump through x16 may land
/// where a call may, under branch target identification.
macro_rules! forwarder {
    ($name:ident, $choose:path) => {
        #[unsafe(naked)]
        extern "C" fn $name() {
            std::arch::naked_asm!(
                ".cfi_startproc",
                "bti c",
                "stp x29, x30, [sp, #-32]!",
                ".cfi_def_cfa_offset 32",
                ".cfi_offset x29, -32",
                ".cfi_offset x30, -24",
                "stp x0, x1, [sp, #16]",
                "mov x2, x30",
                "bl {choose}",
                "mov x16, x0",
                "ldp x0, x1, [sp, #16]",
                "ldp x29, x30, [sp], #32",
                ".cfi_def_cfa_offset 0",
                ".cfi_restore x29",
                ".cfi_restore x30",
                "br x16",
                ".cfi_endproc",
                choose = sym $choose,
            )
        }
    };
}
pub(crate) use forwarder;

pub fn set_ip(context: &mut libc::ucontext_t, ip: u64) {
    context.uc_mcontext.pc = ip;
}

/// Runs `work` with `stack` as its stack.
///
/// # Safety
/// `stack` is large enough, and `work` does not unwind.
pub unsafe fn on_stack<F: FnMut()>(stack: &mut [u8], mut work: F) {
    extern "C" fn call<F: FnMut()>(work: &mut F) {
        work();
    }
    let top = stack.as_mut_ptr_range().end as usize & !15;
    // SAFETY: the callee keeps x20, from which the stack pointer is restored. All else is as in any call.
    unsafe {
        std::arch::asm!(
            "mov x20, sp",
            "mov sp, {top}",
            "bl {call}",
            "mov sp, x20",
            top = in(reg) top,
            call = sym call::<F>,
            in("x0") &raw mut work,
            out("x20") _,
            clobber_abi("C"),
        );
    }
}

/// Whether compiled code surely has its whole frame at `ip`, and no more: nothing near it returns, leaves through a
/// register, or moves the stack pointer.
///
/// # Safety
/// The page of `ip` is readable.
pub unsafe fn is_in_body(ip: u64) -> bool {
    /// HotSpot's longest way from the end of a frame to its `ret`, with a poll for safepoints and a signature's check.
    const EPILOGUE: u64 = 8 * 4;
    // SAFETY: it is called only for instructions in the page of `ip`.
    let word = |offset: u64| unsafe { ((ip + offset) as *const u32).read_volatile() };
    let goes_through_register = |word: u32| word >> 25 == 0b110_1011;
    let adds_to_sp = |word: u32| word & 0xbf80_001f == 0x9100_001f;
    let pops_pair = |word: u32| word & 0xffc0_03e0 == 0xa8c0_03e0;
    ip % 4096 < 4096 - EPILOGUE
        && (0..EPILOGUE)
            .step_by(4)
            .map(word)
            .all(|word| !(goes_through_register(word) || adds_to_sp(word) || pops_pair(word)))
}
