//! Sends the windows of a recording to Grafana Pyroscope, through a spool on disk.

mod labels;
mod sender;
mod server;
mod spool;

pub use sender::{Push, Settings};
