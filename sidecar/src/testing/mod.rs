//! For the project's own tests and tools. It is no part of the API, and changes without notice.

pub mod fuzz;
#[cfg(test)]
mod layers;
pub mod tape;
