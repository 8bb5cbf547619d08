//! Reading, where a file with nothing in it is an error.

use std::io::Read;
use std::path::Path;

use anyhow::Result;

use crate::core::advice::Advice;
use crate::core::format::input::{EMPTY, Input};
use crate::core::session::input::{self, NO_SAMPLES, Settings};

/// `name` is for warnings.
pub fn read_from(source: Box<dyn Read + '_>, name: &str, settings: &Settings) -> Result<Input> {
    input::read_from(source, name, settings)?.or_error()
}

/// `-` is stdin.
pub fn read(path: &Path, settings: &Settings) -> Result<Input> {
    input::read(path, settings)?.or_error()
}

/// Whether all that is wrong with a file is that it has nothing in it.
pub fn is_for_emptiness(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Advice>().is_some_and(|advice| advice.cause == EMPTY || advice.cause.ends_with(NO_SAMPLES))
}
