//! How a thread's `PyThreadState` is found. The interpreter's own thread-local is null while the thread runs without
//! the GIL, as in numpy or in any wait. The one of `PyGILState`, a key of the C library's, stays.

use super::layout::ThreadFields;
use crate::core::model::{Address, Arch, Memory};

const MAX_THREADS: usize = 1 << 14;
const MAX_INTERPRETERS: usize = 64;
/// glibc keeps the values of the first 32 keys within so many bytes of a thread's descriptor (nptl/descr.h).
const DESCRIPTOR_SIZE: usize = 0x510;

#[derive(Clone, Copy)]
pub struct Lookup {
    /// From the thread pointer to the thread's descriptor.
    pub descriptor: u64,
    /// The state's place in that. Without one, as under musl, the first interpreter's list is searched.
    pub key: Option<u64>,
}

/// All thread states. `runtime` is the address of `_PyRuntime`.
pub fn states(runtime: Address, fields: ThreadFields, memory: &dyn Memory) -> impl Iterator<Item = Address> {
    let list = move |first: Option<Address>, next: u64| {
        let link = move |node: &Address| memory.word(*node, next);
        std::iter::successors(first, link).take_while(|node| *node != 0)
    };
    let interpreters = list(memory.word(runtime, fields.interpreters), fields.next_interpreter).take(MAX_INTERPRETERS);
    interpreters
        .flat_map(move |interpreter| list(memory.word(interpreter, fields.first), fields.next))
        .take(MAX_THREADS)
}

/// `None` until a thread has run Python code, by when it has its key. That a state leads to a descriptor
/// also proves the layout.
pub fn lookup(arch: Arch, runtime: Address, fields: ThreadFields, memory: &dyn Memory) -> Option<Lookup> {
    let mut lookup = None;
    for state in states(runtime, fields, memory).take(8) {
        let descriptor = memory.word(state, fields.descriptor)?;
        let Some(pointer) = arch.thread_pointer(descriptor, memory) else { continue };
        let in_list = Lookup { descriptor: descriptor.wrapping_sub(pointer), key: None };
        let bytes = memory.bytes(descriptor, DESCRIPTOR_SIZE).unwrap_or_default();
        if let Some(index) = bytes.as_chunks().0.iter().position(|word| u64::from_le_bytes(*word) == state) {
            return Some(Lookup { key: Some(8 * index as u64), ..in_list });
        }
        let current = memory.word(state, fields.current)?;
        if fields.record.map_or(Some(current), |record| memory.word(current, record.frame))? != 0 {
            lookup = Some(in_list);
        }
    }
    lookup
}
