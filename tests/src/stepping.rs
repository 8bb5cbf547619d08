//! QEMU interrupts a guest only between blocks of translated code, and so never in a prologue.

use std::io::Write;

/// While it lives, each block of the lab's guest has one instruction. That is too slow to start a runtime in.
pub struct Stepping;

fn tell_monitor(command: &str) {
    let mut file = std::fs::File::options().append(true).open("/share/to-monitor").expect("this is a guest");
    writeln!(file, "{command}").expect("the host takes it");
}

impl Stepping {
    pub fn begin() -> Self {
        tell_monitor("singlestep on");
        Self
    }
}

impl Drop for Stepping {
    fn drop(&mut self) {
        tell_monitor("singlestep off");
    }
}
