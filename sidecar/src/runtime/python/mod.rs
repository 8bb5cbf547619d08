//! CPython. A call from Python to Python leaves no native frame, so each native frame of the interpreter stands for a run
//! of Python's own frames, which lie in the heap.

mod ask;
mod code;
mod instance;
mod layout;
mod threads;

use self::instance::PythonInstance;
use super::{Host, Instance, Runtime};

pub struct Python;

impl Runtime for Python {
    fn name(&self) -> &'static str {
        "Python"
    }

    fn detect(&self, host: &Host<'_>) -> Option<Box<dyn Instance>> {
        Some(Box::new(PythonInstance::detect(host)?))
    }
}
