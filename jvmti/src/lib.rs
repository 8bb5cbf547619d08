//! Small safe bindings to JVMTI and `AsyncGetCallTrace`. They know nothing of profiling.
#![deny(clippy::unwrap_used, clippy::expect_used)]

mod asgct;
mod env;
mod events;
mod objects;
pub mod sys;

pub use asgct::{AsyncGetCallTrace, CallFrame};
pub use env::{Error, Jvmti, Method, Result};
pub use events::{CompiledMethod, Handler, InlineSite};
pub use objects::{Jni, Local, Vm, Weak};
pub use sys::{Capability, Event};
