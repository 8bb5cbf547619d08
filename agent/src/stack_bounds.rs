//! How much of the interrupted stack can be read without a fault.
//!
//! glibc keeps a thread's descriptor at the top of its stack, and in it the stack's start and size. Their place
//! is private, so it is found by looking for the known values in the descriptor of the agent's own thread.

use std::ops::Range;

const PAGE: usize = 4096;
/// On aarch64 glibc makes a guard so large, and reports the size that was asked for (`ARCH_MIN_GUARD_SIZE`).
const LEAST_GUARD: usize = 64 << 10;
/// What guards may take beyond the 16 KB of x86-64: glibc's, and HotSpot's three zones of a page each, of up to 64 KB.
const LARGER_GUARDS: usize = if cfg!(target_arch = "aarch64") { 4 * LEAST_GUARD } else { 0 };
/// The kernel maps nothing closer than this below the first thread's stack (`MIN_GAP` in arch/x86/mm/mmap.c).
const FIRST_STACK_GAP: u64 = 128 << 20;

/// How a thread's stack is found.
#[derive(Clone, Copy)]
enum Lookup {
    /// The index of its start in glibc's descriptor. Its size follows.
    Word(usize),
    /// For all threads but the first, musl's `pthread_getattr_np` only reads the descriptor (src/thread/pthread_getattr_np.c).
    Attributes,
}

#[derive(Clone, Copy)]
pub struct StackBounds {
    lookup: Option<Lookup>,
    /// The start and the end of the stack of the process's first thread, whose descriptor lies elsewhere.
    first_stack: Option<[usize; 2]>,
    /// A seccomp filter might kill the process for `process_vm_readv`.
    may_ask_kernel: bool,
}

impl StackBounds {
    pub fn discover() -> Self {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
        let lookup = if crate::glibc::is_present() {
            find_block_word_of_first_thread().or_else(find_block_word).map(Lookup::Word)
        } else {
            Some(Lookup::Attributes)
        };
        Self { lookup, first_stack: find_first_stack(), may_ask_kernel: status.contains("Seccomp:\t0") }
    }

    /// The readable bytes from `sp` up, at most `wanted`. They may be a copy in `spare`. Safe in a signal handler.
    pub fn stack(self, sp: usize, wanted: usize, spare: &mut [u8]) -> *const [u8] {
        let in_place = |length: usize| std::ptr::slice_from_raw_parts(sp as *const u8, length.min(wanted));
        if wanted == 0 {
            return in_place(0);
        }
        if let Some(used) = self.used(sp) {
            return in_place(used);
        }
        // This is a coroutine or a signal stack: its end is unknown.
        if !self.may_ask_kernel {
            return in_place(sp.next_multiple_of(PAGE) - sp);
        }
        let length = wanted.min(spare.len());
        let local = libc::iovec { iov_base: spare.as_mut_ptr().cast(), iov_len: length };
        let remote = libc::iovec { iov_base: sp as *mut _, iov_len: length };
        // SAFETY: `spare` has room, and the kernel stops at the first page that it cannot read.
        let copied = unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, &remote, 1, 0) };
        std::ptr::slice_from_raw_parts(spare.as_ptr(), copied.max(0) as usize)
    }

    /// The bytes from `sp` to the stack's end, if that is known.
    pub fn used(self, sp: usize) -> Option<usize> {
        self.own_stack(sp).map(|stack| stack.end - sp)
    }

    /// The bytes from the stack's start to `sp`, with at most 16 KB of guard pages, if that is known.
    pub fn room(self, sp: usize) -> Option<usize> {
        self.own_stack(sp).map(|stack| (sp - stack.start).saturating_sub(LARGER_GUARDS))
    }

    fn own_stack(self, sp: usize) -> Option<Range<usize>> {
        if let Some([start, end]) = self.first_stack
            && (start..end).contains(&sp)
        {
            return Some(start..end);
        }
        let word = match self.lookup? {
            Lookup::Word(word) => word,
            Lookup::Attributes if is_first_thread() => return None,
            Lookup::Attributes => return Some(Attributes::own()?.stack).filter(|stack| stack.contains(&sp)),
        };
        // SAFETY: every descriptor has the same size, and the two words were found inside one.
        let (descriptor, [start, size]) = unsafe {
            let descriptor = libc::pthread_self() as usize;
            (descriptor, (descriptor as *const usize).add(word).cast::<[usize; 2]>().read())
        };
        (start != 0 && (start..descriptor).contains(&sp) && descriptor - start < size).then_some(start..descriptor)
    }
}

fn is_first_thread() -> bool {
    nix::unistd::gettid() == nix::unistd::getpid()
}

fn find_first_stack() -> Option<[usize; 2]> {
    // SAFETY: the call takes a number. The kernel has put these bytes on the stack, above the first frame.
    let end = unsafe { libc::getauxval(libc::AT_RANDOM) } as usize;
    let (limit, _) = nix::sys::resource::getrlimit(nix::sys::resource::Resource::RLIMIT_STACK).ok()?;
    Some([end.checked_sub(limit.min(FIRST_STACK_GAP / 2) as usize)?, end])
}

/// glibc gives the first thread a block that starts at 0 and ends with its stack (`__tls_init_tp`).
fn find_block_word_of_first_thread() -> Option<usize> {
    /// No version's descriptor is shorter.
    const WORDS: usize = 2048 / 8;
    if !is_first_thread() {
        return None;
    }
    // SAFETY: the symbol is a pointer's, and the words lie in this thread's own descriptor.
    unsafe {
        let end = *libc::dlsym(libc::RTLD_DEFAULT, c"__libc_stack_end".as_ptr()).cast::<usize>().as_ref()?;
        let descriptor = libc::pthread_self() as *const usize;
        (0..WORDS - 1).find(|word| descriptor.add(*word).cast::<[usize; 2]>().read_volatile() == [0, end])
    }
}

struct Attributes {
    stack: Range<usize>,
    guard: usize,
}

impl Attributes {
    /// Under glibc it allocates.
    fn own() -> Option<Self> {
        let (mut low, mut size, mut guard) = (std::ptr::null_mut(), 0, 0);
        // SAFETY: the attributes are initialised before they are read.
        unsafe {
            let mut attributes = std::mem::zeroed();
            if libc::pthread_getattr_np(libc::pthread_self(), &mut attributes) != 0 {
                return None;
            }
            libc::pthread_attr_getstack(&attributes, &mut low, &mut size);
            libc::pthread_attr_getguardsize(&attributes, &mut guard);
            libc::pthread_attr_destroy(&mut attributes);
        }
        Some(Self { stack: low as usize..(low as usize).wrapping_add(size), guard })
    }
}

fn find_block_word() -> Option<usize> {
    let Attributes { stack, guard } = Attributes::own()?;
    // SAFETY: the call takes nothing.
    let descriptor = unsafe { libc::pthread_self() } as usize;
    let bytes = stack.end.checked_sub(descriptor).filter(|bytes| *bytes <= 2 * PAGE)?;
    (0..(bytes / 8).saturating_sub(1)).find(|word| {
        // SAFETY: the words lie in this thread's descriptor, or between that and its stack's end.
        let [start, length] = unsafe { (descriptor as *const usize).add(*word).cast::<[usize; 2]>().read_volatile() };
        stack.start.wrapping_sub(start) <= guard.max(LEAST_GUARD) && start.wrapping_add(length) == stack.end
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_stack_is_read_in_place_and_a_bad_pointer_not_at_all() {
        let bounds = std::thread::spawn(StackBounds::discover).join().unwrap();
        std::thread::spawn(move || {
            let (mut spare, local) = ([0; 64], 0u64);
            let stack = bounds.stack(&raw const local as usize, 1 << 20, &mut spare);
            assert_eq!(stack.cast(), &raw const local);
            assert!((64..1 << 16).contains(&stack.len()));
            assert_eq!(bounds.stack(PAGE, 64, &mut spare).len(), 0);
        })
        .join()
        .unwrap();
    }
}
