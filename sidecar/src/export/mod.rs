//! Sends the windows of a recording to Grafana Pyroscope or by OTLP, through a spool on disk.

mod labels;
mod otlp;
mod pieces;
mod sender;
mod server;
mod spool;

pub use sender::{Push, Settings};
