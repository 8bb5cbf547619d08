//! Virtual threads. One that unmounts *freezes* its frames into chunks in the heap. When it is mounted again, only the
//! newest are *thawed* onto its carrier's stack, and the others as it returns to them.
//!
//! ```text
//! JavaThread -> Thread (the carrier) -> Continuation -> StackChunk -> StackChunk (older)
//!                      VirtualThread ---^
//! ```
//!
//! A mounted thread's chunks change within microseconds, so [`ask`] has them copied with each sample. The unmounted
//! ones are found through the JDK's [`registry`], read by [`unmounted`], and sampled by a [`Census`].

pub mod ask;
mod census;
mod chunk;
mod draw;
mod dump;
mod layout;
mod reader;
mod registry;
mod trace;
mod unmounted;

pub use self::census::Census;
pub use self::chunk::Chunk;
pub use self::dump::{dump, dump_core};
pub use self::layout::VirtualLayout;
pub use self::trace::{FrozenStack, PINNED, ROOT};
