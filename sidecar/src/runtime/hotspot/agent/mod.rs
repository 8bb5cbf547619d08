//! The agent as a source, from the connection to the last name.
//!
//! ```text
//! clock --signal--> handler --ring--> records --> join --> naming --> samples, each with a trace
//!   \------------- the kernel's sample --------------^
//! ```

mod clock;
mod echoes;
mod fill_rate;
mod join;
pub mod link;
mod naming;
mod outside;
mod records;
mod source;
pub mod tids;
mod tokens;
mod trace;

pub use clock::{BOTH_SIGNALS_USED, ClockPlan, walker_note};
pub use outside::{Outside, Share};
pub use records::AgentProbes;
pub use source::AgentSource;
pub use trace::{AgentTrace, Manner, Provenance, SharedKnowledge};
