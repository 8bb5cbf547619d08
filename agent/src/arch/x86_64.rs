//! x86-64.

use stackweave_wire::record::REGISTERS;

pub const SHORTEST_INSTRUCTION: u64 = 1;

/// In DWARF's numbering.
pub fn registers(context: &libc::ucontext_t) -> [u64; REGISTERS] {
    use libc::*;
    let order = [
        REG_RAX, REG_RDX, REG_RCX, REG_RBX, REG_RSI, REG_RDI, REG_RBP, REG_RSP, REG_R8, REG_R9, REG_R10, REG_R11,
        REG_R12, REG_R13, REG_R14, REG_R15, REG_RIP,
    ];
    order.map(|register| context.uc_mcontext.gregs.get(register as usize).map_or(0, |value| *value as u64))
}

/// Lets misaligned accesses pass until the handler returns, when the kernel restores the flags.
///
/// A handler starts with its thread's flag for alignment checks (`handle_signal` in arch/x86/kernel/signal.c). HotSpot
/// sets that for a moment of each start, to tell a 386 from a 486 (`generate_get_cpu_info` in vm_version_x86.cpp).
#[inline(always)]
pub fn allow_misalignment() {
    const ALIGNMENT_CHECK: i32 = 1 << 18;
    // SAFETY: it leaves the stack as it was, and changes only the flag that compiled code takes to be clear.
    unsafe { std::arch::asm!("pushfq", "and qword ptr [rsp], {}", "popfq", const !ALIGNMENT_CHECK) };
}

/// Here the kernel passes a handler all three whatever its flags (`x64_setup_rt_frame` in arch/x86/kernel/signal_64.c).
pub fn has_arguments(_info: usize, _context: usize, _local: usize) -> bool {
    true
}

/// The registers at this very place, as far as a call preserves them.
#[inline(always)]
pub fn present_registers() -> [u64; REGISTERS] {
    let mut registers = [0; REGISTERS];
    // SAFETY: it writes only inside the array.
    unsafe {
        std::arch::asm!(
            "mov [rax + 3 * 8], rbx",
            "mov [rax + 6 * 8], rbp",
            "mov [rax + 7 * 8], rsp",
            "mov [rax + 12 * 8], r12",
            "mov [rax + 13 * 8], r13",
            "mov [rax + 14 * 8], r14",
            "mov [rax + 15 * 8], r15",
            "lea rcx, [rip]",
            "mov [rax + 16 * 8], rcx",
            in("rax") &raw mut registers,
            out("rcx") _,
            options(nostack, preserves_flags),
        );
    }
    registers
}

/// As `pthread_self`, with no call.
#[inline(always)]
pub fn thread_pointer() -> u64 {
    let pointer;
    // SAFETY: the ABI has every thread's descriptor start with its own address.
    unsafe { std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, preserves_flags, pure, readonly)) };
    pointer
}

/// The relocations that bind a call, a pointer in the GOT, and one in data.
pub const JUMP_SLOT: u32 = 7;
pub const GLOBAL_DATA: u32 = 6;
pub const ABSOLUTE: u32 = 1;

/// Defines a function that passes its two arguments and its return address to `$choose`, and then jumps to what that returns. The callee so
/// gets the return address of our caller, by which the dynamic linker tells who is asking.
macro_rules! forwarder {
    ($name:ident, $choose:path) => {
        #[unsafe(naked)]
        extern "C" fn $name() {
            std::arch::naked_asm!(
                ".cfi_startproc",
                "endbr64",
                "sub rsp, 24",
                ".cfi_adjust_cfa_offset 24",
                "mov [rsp], rdi",
                "mov [rsp + 8], rsi",
                "mov rdx, [rsp + 24]",
                "call {choose}",
                "mov rdi, [rsp]",
                "mov rsi, [rsp + 8]",
                "add rsp, 24",
                ".cfi_adjust_cfa_offset -24",
                "jmp rax",
                ".cfi_endproc",
                choose = sym $choose,
            )
        }
    };
}
pub(crate) use forwarder;

pub fn set_ip(context: &mut libc::ucontext_t, ip: u64) {
    context.uc_mcontext.gregs[libc::REG_RIP as usize] = ip as i64;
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
    // SAFETY: the callee keeps r12, from which the stack pointer is restored. All else is as in any call.
    unsafe {
        std::arch::asm!(
            "mov r12, rsp",
            "mov rsp, {top}",
            "call {call}",
            "mov rsp, r12",
            top = in(reg) top,
            call = sym call::<F>,
            in("rdi") &raw mut work,
            out("r12") _,
            clobber_abi("C"),
        );
    }
}

/// Whether compiled code surely has its whole frame at `ip`: no `ret` is near, and no `push` or `pop` is next.
///
/// # Safety
/// The page of `ip` is readable.
pub unsafe fn is_in_body(ip: u64) -> bool {
    /// HotSpot's longest way from the end of a frame to its `ret`, with a poll for safepoints.
    const EPILOGUE: u64 = 20;
    // SAFETY: it is called only for bytes in the page of `ip`.
    let byte = |offset: u64| unsafe { ((ip + offset) as *const u8).read_volatile() };
    let moves_sp = |byte: u8| (0x50..0x60).contains(&byte);
    ip % 4096 < 4096 - EPILOGUE
        && (0..EPILOGUE).all(|offset| byte(offset) != 0xc3)
        && !moves_sp(byte((byte(0) == 0x41).into()))
}
