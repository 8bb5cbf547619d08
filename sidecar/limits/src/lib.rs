//! Bounds on the memory that a profiled program can make stackweave take.

mod budget;
mod cache;

pub use budget::{Budget, Lease};
pub use cache::Cache;
