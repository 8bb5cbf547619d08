//! A JVM under a command that `stackweave record` has launched.

use std::io::{self, Read};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::Duration;

use stackweave_wire::control::lobby_socket;

const VARIABLE: &str = "JAVA_TOOL_OPTIONS";

/// Tells the launcher of this JVM, and waits until it hangs up, as it does once its events are open. Nobody listens
/// when the recording is over, so a JVM that starts after that does not wait.
pub fn announce(lobby: &str, limit: Duration) -> io::Result<()> {
    let mut stream = UnixStream::connect_addr(&SocketAddr::from_abstract_name(lobby_socket(lobby))?)?;
    stream.set_read_timeout(Some(limit))?;
    let _ = stream.read(&mut [0]);
    Ok(())
}

/// Makes the JVMs that this one starts load the agent too. This one has read the variable already, and so is spared
/// the line that a JVM prints about it.
///
/// # Safety
/// No other thread uses the environment.
pub unsafe fn pass_on(launcher: i32, lobby: &str) {
    let Some(library) = crate::sidecar::own_path() else { return };
    let mut options = std::env::var_os(VARIABLE).unwrap_or_default();
    if !options.is_empty() {
        options.push(" ");
    }
    options.push("-agentpath:");
    options.push(library);
    options.push(format!("=launcher={launcher},lobby={lobby}"));
    // SAFETY: by the caller's promise.
    unsafe { std::env::set_var(VARIABLE, options) };
}
