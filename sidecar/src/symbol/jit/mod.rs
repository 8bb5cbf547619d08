//! The names that JIT compilers publish for their code, in perf maps and jitdump files.

mod doubts;
mod feed;
mod growth;
mod jitdump;
mod perf_map;
mod store;
pub(crate) mod trim;

pub use feed::Feed;
pub(crate) use growth::expect_maps;
pub use jitdump::Jitdump;
pub use perf_map::PerfMap;
pub use store::Store;

/// A longer name is cut.
const MAX_NAME: usize = 4096;

/// Turns the bytes of a file, in pieces of any size, into entries of a store.
pub trait Parser {
    /// `time` serves for entries that carry none.
    fn push(&mut self, bytes: &[u8], time: u64, store: &mut Store);

    /// The file has stopped growing: what was held back is all there will be.
    fn finish(&mut self, _time: u64, _store: &mut Store) {}

    /// Lines or records that could not be read.
    fn skipped(&self) -> u64;
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_NAME)]).into_owned()
}
