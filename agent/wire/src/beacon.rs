//! How a sidecar finds an agent. This format never changes, so that any two versions recognise each other.
//!
//! The agent maps an empty memfd whose name holds its wire version, the name of its abstract socket and a secret.
//! Only the JVM's user and root can read that name in `/proc/PID/maps`, and nothing is left in any file system.

use std::fmt;

const PREFIX: &str = "stackweave-beacon:";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Beacon {
    pub version: u32,
    pub socket: u64,
    /// Proves the right to read the JVM's maps. A peer's uid alone does not: in a user namespace, every
    /// unmapped user appears as `nobody`.
    pub secret: u64,
}

impl Beacon {
    /// Reads the path of a mapping.
    pub fn parse(path: &str) -> Option<Self> {
        let mut fields = path.strip_prefix("/memfd:")?.strip_prefix(PREFIX)?.split([':', ' ']);
        let mut next = || u64::from_str_radix(fields.next()?, 16).ok();
        Some(Self { version: next()?.try_into().ok()?, socket: next()?, secret: next()? })
    }

    pub fn socket_name(&self) -> String {
        format!("stackweave-{:x}", self.socket)
    }
}

impl fmt::Display for Beacon {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{:x}:{:x}:{:x}", self.version, self.socket, self.secret)
    }
}
