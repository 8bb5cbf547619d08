//! stackweave's sidecar. Data moves one way, and a stage knows nothing of those after it:
//!
//! ```text
//! target -> sample -> unwind -> symbol -> profile -> format
//! ```
//!
//! [`record`] drives the stages, and each [`runtime`] plugs into the unwinding and the naming.

pub mod advice;
pub mod bundle;
pub mod cli;
pub mod fleet;
pub mod format;
pub mod hotspot;
pub mod profile;
pub mod record;
pub mod runtime;
pub mod sample;
pub mod symbol;
pub mod target;
pub mod text;
pub mod unwind;
mod v8;

/// Property tests give the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
