//! What the library offers on purpose. No type of the core shows in it, so that the core is free to change.
#![warn(missing_docs)]

mod profile;
mod recording;

use std::fmt;

pub use self::profile::{Frame, Profile, Stack};
pub use self::recording::Recording;
use crate::core::advice::Advice;

/// Something that went wrong. It shows as its cause.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Error {
    /// It may quote the target's text.
    pub cause: String,
    /// What would mend it, in the words of the command line.
    pub cure: Option<String>,
}

impl Error {
    fn of(error: anyhow::Error) -> Self {
        let Advice { cause, cure } = Advice::of(&error);
        Self { cause, cure: (!cure.is_empty()).then_some(cure) }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines: Vec<_> = self.cause.lines().map(crate::core::text::printable).collect();
        f.write_str(&lines.join("\n"))
    }
}

impl std::error::Error for Error {}
