//! What depends on the processor. It is chosen for each recording, so that either kind reads the other's. The stages use
//! only the names that stand here, and never an architecture's folder.

pub mod aarch64;
mod cursor;
mod value;
pub mod x86_64;

use std::ops::Range;

use object::elf;

pub use self::aarch64::link;
pub use self::cursor::Cursor;
pub use self::value::{Caller, Traced, Value, Verdict};
use crate::core::model::{Address, Arch, Memory, Registers, Stack, Stop};

/// The slots that mean the same on each processor.
pub const FP: u16 = 6;
pub const SP: u16 = 7;
pub const IP: u16 = 16;
/// r14 or x28, in which a runtime with tasks of its own keeps the present one.
pub const TASK: u16 = 14;
/// The frame pointer and five others.
pub const CALLEE_SAVED: u32 = 1 << 3 | 1 << FP | 0xf << 12;

/// The words of this machine's `struct pt_regs`, as BPF sees it.
pub const SAVED_WORDS: usize = if cfg!(target_arch = "aarch64") { 34 } else { 21 };

/// The numbers of the system calls in which an event loop waits on this machine.
pub const POLL_CALLS: &[i64] = &[
    #[cfg(target_arch = "x86_64")]
    libc::SYS_epoll_wait,
    libc::SYS_epoll_pwait,
];

/// What is known of a thread whose registers are on their way to a signal handler's.
pub enum Delivery {
    /// The signal's frame is at the sp, and has the registers of this code.
    Interrupts(Cursor),
    /// The pc may be the handler's, with the sp of the code that it interrupts.
    FrameOutOfReach,
}

impl Arch {
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Aarch64 } else { Self::X86_64 };

    pub fn of_elf(machine: u16) -> Option<Self> {
        match machine {
            elf::EM_X86_64 => Some(Self::X86_64),
            elf::EM_AARCH64 => Some(Self::Aarch64),
            _ => None,
        }
    }

    /// As `uname -m` has it.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "x86_64" => Some(Self::X86_64),
            "aarch64" | "arm64" => Some(Self::Aarch64),
            _ => None,
        }
    }

    /// By the column in which unwind tables have the return address.
    pub fn of_return_column(column: u16) -> Self {
        if column == IP { Self::X86_64 } else { Self::Aarch64 }
    }

    /// The slot of the register with this number in DWARF, if it has one.
    pub fn slot(self, number: u16) -> Option<u16> {
        match self {
            Self::X86_64 => (number <= IP).then_some(number),
            Self::Aarch64 => aarch64::slot(number.try_into().ok()?),
        }
    }

    /// The slot of the register in which a call leaves its return address.
    pub fn link_register(self) -> Option<u16> {
        (self == Self::Aarch64).then_some(aarch64::LR)
    }

    pub fn without_signature(self, return_address: Address) -> Address {
        match self {
            Self::X86_64 => return_address,
            Self::Aarch64 => return_address & aarch64::ADDRESS_MASK,
        }
    }

    /// Whether its files have local symbols such as `$x`, which only tell code from data (ELF for AArch64, "Mapping symbols").
    pub fn has_mapping_symbols(self) -> bool {
        self == Self::Aarch64
    }

    fn perf_numbers(self) -> [u64; 17] {
        match self {
            Self::X86_64 => x86_64::PERF_NUMBERS,
            Self::Aarch64 => aarch64::NUMBERS.map(u64::from),
        }
    }

    /// perf's `sample_regs_user` for these slots.
    pub fn perf_mask(self, slots: impl IntoIterator<Item = u16>) -> u64 {
        slots.into_iter().fold(0, |mask, slot| mask | 1 << self.perf_numbers()[usize::from(slot)])
    }

    /// `value_of` takes perf's number for a register.
    pub fn registers_of_perf(self, value_of: impl Fn(u64) -> Option<u64>) -> Registers {
        let mut registers = Registers::unknown(self);
        for (slot, perf_number) in (0..).zip(self.perf_numbers()) {
            registers.set(slot, value_of(perf_number));
        }
        registers
    }

    /// `saved` is the kernel's `struct pt_regs`, as BPF and a core file have it.
    pub fn saved_registers(self, saved: &[u64]) -> Registers {
        let indices = match self {
            Self::X86_64 => x86_64::SAVED_INDICES,
            Self::Aarch64 => aarch64::NUMBERS.map(usize::from),
        };
        let mut registers = Registers::unknown(self);
        for (slot, index) in (0..).zip(indices) {
            registers.set(slot, saved.get(index).copied());
        }
        registers
    }

    pub fn is_in_system_call(self, saved: &[u64], code: &dyn Memory) -> bool {
        match self {
            Self::X86_64 => x86_64::is_in_system_call(saved),
            Self::Aarch64 => self.saved_registers(saved).get(IP).is_some_and(|pc| aarch64::is_at_system_call(code, pc)),
        }
    }

    /// Whether a call can have left this return address. `None` if the code cannot be read.
    pub fn follows_call(self, code: &dyn Memory, return_address: Address) -> Option<bool> {
        match self {
            Self::X86_64 => x86_64::follows_call(code, return_address),
            Self::Aarch64 => aarch64::follows_call(code, return_address),
        }
    }

    /// Whether the kernel has the code to which a signal's handler returns. If not, it is in a file.
    pub fn kernel_ends_signals(self) -> bool {
        self == Self::Aarch64
    }

    /// The start of the code to which a signal's handler returns, if the cursor is in it.
    pub fn signal_return(self, cursor: &Cursor, code: &dyn Memory) -> Option<Address> {
        match self {
            Self::X86_64 => x86_64::thread::signal_return(cursor, code),
            Self::Aarch64 => aarch64::thread::signal_return(cursor, code),
        }
    }

    /// What the signal has interrupted whose frame is at `sp`.
    pub fn interrupted_by_signal(self, sp: Address, stack: &Stack<'_>) -> Result<Cursor, Stop> {
        match self {
            Self::X86_64 => x86_64::thread::interrupted_by_signal(sp, stack),
            Self::Aarch64 => aarch64::thread::interrupted_by_signal(sp, stack),
        }
    }

    /// Whether the kernel has given the thread only some of a signal handler's registers.
    pub fn delivery(self, cursor: &Cursor, stack: &Stack<'_>, is_in_kernel: bool) -> Option<Delivery> {
        match self {
            Self::X86_64 if is_in_kernel && x86_64::thread::is_ahead_of_signal_frame(&cursor.registers, stack) => {
                Some(Delivery::FrameOutOfReach)
            }
            Self::X86_64 => None,
            Self::Aarch64 => aarch64::thread::interrupted_by_delivery(cursor, stack).map(Delivery::Interrupts),
        }
    }

    /// By which the kernel moves the pc back to restart a call.
    pub fn system_call_length(self) -> u64 {
        match self {
            Self::X86_64 => x86_64::SYSCALL_LENGTH,
            Self::Aarch64 => aarch64::INSTRUCTION,
        }
    }

    /// Whether a relocation only adds the load address.
    pub fn is_relative(self, relocation: u32) -> bool {
        relocation == if self == Self::X86_64 { elf::R_X86_64_RELATIVE } else { elf::R_AARCH64_RELATIVE }
    }

    /// Whether its addend is a function that picks the callee at load time.
    pub fn is_choosing(self, relocation: u32) -> bool {
        relocation == if self == Self::X86_64 { elf::R_X86_64_IRELATIVE } else { elf::R_AARCH64_IRELATIVE }
    }

    /// The slot of the global offset table through which the entry of a procedure linkage table jumps that has this address.
    pub fn plt_slot(self, code: &dyn Memory, table: Address, entry_size: u64, address: Address) -> Option<Address> {
        match self {
            Self::X86_64 => x86_64::plt::slot(code, table, entry_size, address),
            Self::Aarch64 => aarch64::plt::slot(code, address),
        }
    }

    /// The ways to the caller that at most `budget` instructions ahead of the pc show, in the order in which to try them.
    pub fn callers(self, code: &dyn Memory, cursor: &Cursor, budget: usize) -> Vec<Caller> {
        match self {
            Self::X86_64 => x86_64::prologue::callers(code, cursor, budget),
            Self::Aarch64 => aarch64::prologue::callers(code, cursor, budget),
        }
    }

    /// The distance from the stack pointer up to the frame pointer, at the call in `function` that returns to `pc`.
    pub fn frame_size_at_call(
        self,
        code: &dyn Memory,
        function: Range<Address>,
        pc: Address,
        budget: usize,
    ) -> Option<i32> {
        match self {
            Self::X86_64 => x86_64::prologue::frame_size_at_call(code, function, pc, budget),
            Self::Aarch64 => aarch64::prologue::frame_size_at_call(code, function, pc, budget),
        }
    }

    /// The address of the last instruction of `code`, which starts at `start`, if it runs on into the one after it.
    pub fn last_instruction(self, code: &[u8], start: Address) -> Option<Address> {
        match self {
            Self::X86_64 => x86_64::prologue::last_instruction(code, start),
            Self::Aarch64 => aarch64::prologue::last_instruction(code, start),
        }
    }

    /// How many of the bytes at `address` lie below a thread's descriptor, if they hold one.
    pub fn below_descriptor(self, bytes: &[u8], address: Address) -> Option<usize> {
        match self {
            Self::X86_64 => x86_64::thread::below_descriptor(bytes, address),
            Self::Aarch64 => aarch64::thread::below_descriptor(bytes, address),
        }
    }

    /// That of the thread with this `pthread_t`. `None` if it is no thread's.
    pub fn thread_pointer(self, descriptor: Address, memory: &dyn Memory) -> Option<Address> {
        match self {
            Self::X86_64 => memory.u64(descriptor).filter(|first_word| *first_word == descriptor),
            Self::Aarch64 => aarch64::thread::pointer(descriptor, memory),
        }
    }
}

/// Whether `stack` starts with the frame of a signal that has interrupted these registers.
pub fn is_at_signal_frame(stack: &[u8], interrupted: &Registers) -> bool {
    let (Some(sp), Some(pc)) = (interrupted.get(SP), interrupted.get(IP)) else { return false };
    let offsets: &[usize] = match interrupted.arch {
        Arch::X86_64 => &x86_64::thread::SAVED_AT,
        Arch::Aarch64 => &[aarch64::thread::SAVED_SP],
    };
    let saved = [sp, pc].map(u64::to_le_bytes);
    offsets.iter().any(|offset| stack.get(*offset..).is_some_and(|rest| rest.starts_with(saved.as_flattened())))
}
