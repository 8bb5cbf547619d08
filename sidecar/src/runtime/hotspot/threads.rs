//! The VM's Java threads, by the kernel's ids.

use stackweave_limits::Cache;

use super::classes::Classes;
use super::heap::Heap;
use super::layout::{Layout, names};
use super::structs::Structs;
use crate::core::model::{Address, Arch, Memory, Pid, Timestamp};

const MAX_THREADS: usize = 1 << 16;
/// glibc's and musl's are smaller, with the values of a thread's keys.
const MAX_DESCRIPTOR: u64 = 4096;

/// Every JDK with ZGC gives the kernel the first 15 bytes of a thread's name, but not of the first thread's.
fn agree(name: &str, kernel_name: &str) -> bool {
    let start = kernel_name.split("..").next().unwrap_or_default().trim_end_matches(char::REPLACEMENT_CHARACTER);
    kernel_name.len() >= 15 && name.starts_with(start) || [kernel_name, "main", "DestroyJavaVM"].contains(&name)
}

/// The ways from a running thread to its Java objects.
#[derive(Clone, Copy)]
pub struct Roots {
    /// From its thread pointer to where the C library keeps its `JavaThread` for it.
    pub java_thread: Option<u64>,
    /// The offsets of two handles in that.
    pub platform_thread: u64,
    pub virtual_thread: u64,
}

pub struct Threads {
    structs: Structs,
    layout: Layout,
    heap: Option<Heap>,
    known: Cache<Pid, Address, MAX_THREADS>,
    /// The collector's threads are never found, and must not cause a search each time.
    absent: Cache<Pid, (), MAX_THREADS>,
    next_search: Timestamp,
}

impl Threads {
    pub fn new(structs: &Structs, layout: &Layout) -> Self {
        Self {
            structs: structs.clone(),
            layout: layout.clone(),
            heap: None,
            known: Cache::default(),
            absent: Cache::default(),
            next_search: Timestamp::BOOT,
        }
    }

    pub fn classes<'a>(&'a self, memory: &'a dyn Memory) -> Classes<'a> {
        Classes { structs: &self.structs, layout: &self.layout.metadata, memory }
    }

    pub fn may_be_virtual(&self) -> bool {
        self.structs.find(names::VIRTUAL_THREAD).is_some()
    }

    /// `None` until a thread has its Java object, and so the class `Thread` is initialised.
    pub fn roots(&self, memory: &dyn Memory) -> Option<Roots> {
        let platform_thread = self.structs.find(names::PLATFORM_THREAD)?;
        let thread =
            self.all(memory)?.find(|thread| memory.word(*thread, platform_thread).is_some_and(|at| at != 0))?;
        // The VM keeps each thread's under one key (threadLocalStorage_posix.cpp), whose place no table tells.
        let search = || {
            let os_thread = memory.word(thread, self.structs.find(names::OS_THREAD)?)?;
            let descriptor = memory.word(os_thread, self.structs.find("OSThread::_pthread_id")?)?;
            let offset =
                (0..MAX_DESCRIPTOR).step_by(8).find(|offset| memory.word(descriptor, *offset) == Some(thread))?;
            let pointer = match self.structs.arch {
                Arch::X86_64 => descriptor,
                arch => arch.thread_pointer(descriptor, memory)?,
            };
            Some(descriptor.wrapping_add(offset).wrapping_sub(pointer))
        };
        Some(Roots {
            java_thread: search(),
            platform_thread,
            virtual_thread: self.structs.find(names::VIRTUAL_THREAD)?,
        })
    }

    /// Each `JavaThread`.
    pub fn list(&self, memory: &dyn Memory) -> Vec<Address> {
        self.all(memory).into_iter().flatten().collect()
    }

    /// Those that a safepoint has to wait for: `_thread_in_vm` to `_thread_in_Java_trans` of `JavaThreadState`.
    pub fn in_java_or_vm(&self, memory: &dyn Memory) -> Vec<Address> {
        let state = |thread| memory.int(thread, self.structs.find("JavaThread::_thread_state")?);
        self.all(memory).into_iter().flatten().filter(|thread| matches!(state(*thread), Some(6..=9))).collect()
    }

    pub fn tid(&self, thread: u64, memory: &dyn Memory) -> Option<i32> {
        memory
            .int(memory.word(thread, self.structs.find(names::OS_THREAD)?)?, self.structs.find("OSThread::_thread_id")?)
    }

    /// Newest first.
    fn all<'a>(&self, memory: &'a dyn Memory) -> Option<Box<dyn Iterator<Item = u64> + 'a>> {
        let find = |name| self.structs.find(name);
        if let (Some(head), Some(next)) = (find("Threads::_thread_list"), find("JavaThread::_next")) {
            return Some(Box::new(
                std::iter::successors(memory.u64(head), move |at| memory.word(*at, next)).take(MAX_THREADS),
            ));
        }
        let list = memory.u64(find("ThreadsSMRSupport::_java_thread_list")?)?;
        let (array, length) =
            (memory.word(list, find("ThreadsList::_threads")?)?, memory.int(list, find("ThreadsList::_length")?)?);
        Some(Box::new(
            (0..length.clamp(0, MAX_THREADS as i32) as u64)
                .rev()
                .filter_map(move |index| memory.word(array, 8 * index)),
        ))
    }

    fn find(&mut self, tid: Pid, memory: &dyn Memory) -> Option<u64> {
        if let Some(thread) = self.known.get(&tid).filter(|thread| self.tid(**thread, memory) == Some(tid)) {
            return Some(*thread);
        }
        let start = Timestamp::now();
        if self.absent.get(&tid).is_some() && start < self.next_search {
            return None;
        }
        for thread in self.all(memory)? {
            let Some(found) = self.tid(thread, memory) else { continue };
            self.known.insert(found, thread);
            if found == tid {
                return Some(thread);
            }
        }
        self.absent.insert(tid, ());
        // Fruitless searches take no more than a hundredth of the time.
        self.next_search = Timestamp::now() + 100 * start.elapsed();
        None
    }

    pub fn name(&mut self, tid: Pid, memory: &dyn Memory) -> Option<String> {
        let thread = self.find(tid, memory)?;
        if self.heap.is_none() {
            self.heap = Heap::read(self.classes(memory));
        }
        let (heap, object) = (self.heap.as_ref()?, memory.word(thread, self.structs.find(names::PLATFORM_THREAD)?)?);
        heap.thread_name(
            heap.uncoloured(if self.structs.find(names::HANDLE).is_some() { memory.u64(object)? } else { object }),
            thread,
            memory,
        )
    }

    /// Whether a name from the heap is the thread's, and not some other text that has taken its place.
    pub fn is_credible(&self, name: &str, kernel_name: &str) -> bool {
        self.heap.as_ref().is_none_or(|heap| !heap.has_stale_references) || agree(name, kernel_name)
    }

    /// The fp with which a thread left Java, if it did so at this sp.
    pub fn anchored_fp(&mut self, tid: Pid, sp: u64, memory: &dyn Memory) -> Option<u64> {
        let anchor = self.find(tid, memory)?.wrapping_add(self.layout.thread_anchor);
        let [last_sp, _, last_fp] = self.layout.anchor.map(|field| memory.word(anchor, field));
        last_fp.filter(|fp| *fp != 0 && last_sp == Some(sp))
    }
}
