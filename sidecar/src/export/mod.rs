//! Sends the windows of a recording to Grafana Pyroscope, through a spool on disk.

mod labels;
mod pyroscope;
mod sender;
mod spool;

pub use sender::{Push, Settings};
