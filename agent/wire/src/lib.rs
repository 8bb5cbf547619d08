//! All that the agent and the sidecar have in common: how they meet, their messages, and the ring.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used))]

pub mod ask;
pub mod beacon;
pub mod control;
pub mod malloc;
pub mod map_style;
pub mod memfd;
pub mod record;
pub mod ring;
pub mod smap;

/// Changes whenever a message, a record or the ring changes.
pub const VERSION: u32 = 3;

/// The source line of a bytecode index, given pairs of an index and the line that starts there.
pub fn line_of(table: &[(u16, u16)], bci: i32) -> Option<u32> {
    let started = table.iter().filter(|(start, _)| i32::from(*start) <= bci.max(0));
    started.max_by_key(|(start, _)| *start).map(|(_, line)| u32::from(*line))
}
