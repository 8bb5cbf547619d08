//! How a thread's `PyThreadState` is found. The interpreter's own thread-local is null while the thread runs without
//! the GIL, as in numpy or in any wait. The one of `PyGILState`, a key of the C library's, stays.

use super::layout::ThreadFields;
use crate::core::model::{Address, Memory};

const MAX_THREADS: usize = 1 << 14;
const MAX_INTERPRETERS: usize = 64;
/// glibc keeps the values of the first 32 keys within so many bytes of a thread's descriptor (nptl/descr.h).
const DESCRIPTOR_SIZE: usize = 0x510;

#[derive(Clone, Copy)]
pub enum Lookup {
    /// At this offset from the thread pointer.
    InDescriptor(u64),
    /// By a search of the first interpreter's list, as under musl.
    InList,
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

/// `None` until a thread has run Python code, by when it has its key. It also proves the layout: on x86-64 a descriptor
/// starts with its own address.
pub fn lookup(runtime: Address, fields: ThreadFields, memory: &dyn Memory) -> Option<Lookup> {
    let mut lookup = None;
    for state in states(runtime, fields, memory).take(8) {
        let descriptor = memory.word(state, fields.descriptor)?;
        let Some(bytes) =
            memory.bytes(descriptor, DESCRIPTOR_SIZE).filter(|_| memory.u64(descriptor) == Some(descriptor))
        else {
            continue;
        };
        if let Some(index) = bytes.as_chunks().0.iter().position(|word| u64::from_le_bytes(*word) == state) {
            return Some(Lookup::InDescriptor(8 * index as u64));
        }
        let current = memory.word(state, fields.current)?;
        if fields.record.map_or(Some(current), |record| memory.word(current, record.frame))? != 0 {
            lookup = Some(Lookup::InList);
        }
    }
    lookup
}
