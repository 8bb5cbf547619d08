//! Java Flight Recorder files. The format has no specification: the facts are those of the JDK's `ChunkParser` and
//! `MetadataReader`, and of async-profiler's `JfrReader`.
//!
//! ```text
//! file       = chunk...                 each complete in itself
//! chunk      = header event...
//! event      = size type field...       integers are varints, and the size counts itself
//! metadata   = the event of type 0      a tree of elements that describes every other type
//! checkpoint = an event of type 1       pools of constants, which the events before or after it refer to by key
//! ```

mod bytes;
mod chunk;
mod constants;
mod decode;
mod events;
mod metadata;
mod pools;
mod read;
mod schema;
mod write;

pub(super) use read::read;
pub(super) use write::write;

pub const MAGIC: &[u8] = b"FLR\0";
const HEADER_SIZE: u64 = 68;
const METADATA: u64 = 0;
const CHECKPOINT: u64 = 1;
/// The bit of the header's last word which says that integers are varints.
const COMPRESSED_INTEGERS: u32 = 1;

/// The byte before a string.
mod string_tag {
    pub const NULL: u8 = 0;
    pub const EMPTY: u8 = 1;
    pub const CONSTANT: u8 = 2;
    pub const UTF8: u8 = 3;
    pub const UTF16: u8 = 4;
    pub const LATIN1: u8 = 5;
}
