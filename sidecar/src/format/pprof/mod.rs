//! pprof, the format that loses nothing.
//!
//! The process and the thread are the labels `process`, `pid`, `thread` and `tid`. A function's system name is its
//! name with its kind and tier after it, as in `a.B.c [java inlined]`. Times stand in fields of our own, which other
//! readers pass over, as protobuf has them do.

mod messages;
mod read;
mod write;

pub(crate) use read::read;
pub(super) use read::recognises;
pub use write::write;

use crate::core::profile::{Kind, Tier};

const KINDS: [(Kind, &str); 6] = [
    (Kind::Native, "native"),
    (Kind::Kernel, "kernel"),
    (Kind::Java, "java"),
    (Kind::JavaScript, "javascript"),
    (Kind::Jit, "jit"),
    (Kind::Marker, "marker"),
];
const TIERS: [(Tier, &str); 4] = [
    (Tier::Optimised, ""),
    (Tier::Interpreted, " interpreted"),
    (Tier::Baseline, " baseline"),
    (Tier::Inlined, " inlined"),
];
