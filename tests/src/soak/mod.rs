//! The rounds of the soak. Each panics if its target or the sidecar came to harm, and counts the stacks that cannot occur.

pub mod hostile;
pub mod subjects;
pub mod tally;
