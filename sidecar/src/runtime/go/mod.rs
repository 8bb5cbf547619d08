//! Go. The table by which its runtime walks and names its own stacks survives stripping, and serves us in the same way.

mod assembly;
mod instance;
mod locate;
mod scheduler;
mod table;

use self::instance::GoInstance;
use super::{Host, Instance, Runtime};

pub struct Go;

impl Runtime for Go {
    fn name(&self) -> &'static str {
        "Go"
    }

    fn detect(&self, host: &Host<'_>) -> Option<Box<dyn Instance>> {
        let is_go = [".go.buildinfo", ".gopclntab", ".note.go.buildid"]
            .iter()
            .any(|name| host.module.file.section(name).is_some());
        is_go.then(|| Box::new(GoInstance::new(host)) as Box<dyn Instance>)
    }
}
