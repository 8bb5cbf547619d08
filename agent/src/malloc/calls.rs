//! The hooks. A call that is not sampled costs a subtraction or a look at one byte, and then a jump to the allocator.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use stackweave_wire::malloc::{Effect, FUNCTIONS};

use super::countdown::Countdown;
use super::session::{self, Block};

/// No function of the table has more than six arguments, and each is passed in a register. `operator new` may throw.
type Call = extern "C-unwind" fn(u64, u64, u64, u64, u64, u64) -> u64;
type Arguments = [u64; 6];

/// Each is set before its hook is put anywhere, and then stays: a copy of a hook's address may outlive its session.
pub static ORIGINALS: [AtomicUsize; FUNCTIONS.len()] = [const { AtomicUsize::new(0) }; _];

macro_rules! hooks {
    ($($index:literal)*) => { [$(hook::<$index>),*] };
}

pub const HOOKS: [Call; FUNCTIONS.len()] = hooks!(
    0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32 33 34 35 36 37 38 39 40
);

#[expect(clippy::indexing_slicing, reason = "it is worked out at compile time")]
const fn effect(index: usize) -> Effect {
    FUNCTIONS[index].effect
}

#[inline(always)]
fn original<const F: usize>([a, b, c, d, e, f]: Arguments) -> u64 {
    // SAFETY: `F` is an index of the table, whose entry is the function of which this is the hook.
    let call = unsafe { std::mem::transmute::<usize, Call>(ORIGINALS.get_unchecked(F).load(Relaxed)) };
    call(a, b, c, d, e, f)
}

/// A reservation is no use of memory, and a fixed mapping as a rule commits a part of one, as a runtime's heap does.
#[inline(always)]
fn is_memory(protection: u64, flags: u64) -> bool {
    let flags = flags as i32 & (libc::MAP_ANONYMOUS | libc::MAP_FIXED | libc::MAP_NORESERVE);
    flags == libc::MAP_ANONYMOUS && protection as i32 != libc::PROT_NONE
}

#[inline(always)]
fn size_asked_for(effect: Effect, arguments: Arguments) -> u64 {
    let argument = |index: usize| arguments.get(index).copied().unwrap_or(0);
    match effect {
        Effect::Allocate { size, count } | Effect::Resize { size, count } => {
            argument(size).saturating_mul(count.map_or(1, argument))
        }
        Effect::Store => argument(2),
        Effect::Map if is_memory(argument(2), argument(3)) => argument(1),
        Effect::Map | Effect::Remap | Effect::Unmap | Effect::Free => 0,
    }
}

extern "C-unwind" fn hook<const F: usize>(a: u64, b: u64, c: u64, d: u64, e: u64, f: u64) -> u64 {
    let arguments = [a, b, c, d, e, f];
    let passes = || Countdown::own().passes(size_asked_for(const { effect(F) }, arguments));
    let is_plain = match const { effect(F) } {
        Effect::Allocate { .. } | Effect::Store => passes(),
        Effect::Resize { .. } => !session::may_follow(a) && passes(),
        Effect::Free => !session::may_follow(a),
        Effect::Map | Effect::Remap | Effect::Unmap => false,
    };
    if is_plain { original::<F>(arguments) } else { examine::<F>(a, b, c, d, e, f) }
}

/// A free is told before it happens, since another thread may get the address at once.
#[cold]
#[inline(never)]
extern "C-unwind" fn examine<const F: usize>(a: u64, b: u64, c: u64, d: u64, e: u64, f: u64) -> u64 {
    let (effect, arguments) = (const { effect(F) }, [a, b, c, d, e, f]);
    match effect {
        Effect::Free | Effect::Resize { .. } => session::free(a),
        Effect::Unmap => session::unmap(a, b),
        Effect::Map if d as i32 & libc::MAP_FIXED != 0 => session::unmap(a, b),
        // Nothing here tells whether a file lies behind it, so what it becomes is not counted.
        Effect::Remap => session::unmap(a, b),
        Effect::Allocate { .. } | Effect::Store | Effect::Map => {}
    }
    let size = size_asked_for(effect, arguments);
    if size == 0 || Countdown::own().passes(size) {
        return original::<F>(arguments);
    }
    let result = original::<F>(arguments);
    let address = match effect {
        // SAFETY: `posix_memalign` has just written there.
        Effect::Store if result as i32 == 0 => unsafe { (a as *const u64).read() },
        Effect::Store => 0,
        Effect::Map if result == libc::MAP_FAILED as u64 => 0,
        _ => result,
    };
    if address != 0 {
        session::allocate(Block { function: F as u32, address, size, is_mapping: effect == Effect::Map });
    }
    result
}
