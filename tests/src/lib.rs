//! What the end-to-end tests, the benchmark and the soak share: the tools, the targets, and the reading of results.

pub mod load;
pub mod neighbours;
pub mod process;
pub mod recording;
pub mod soak;
pub mod stepping;
pub mod tools;
