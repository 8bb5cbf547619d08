//! Something that went wrong or is missing, with its cure. It serves as an error and as a note in the summary.

mod rights;

pub(crate) use rights::Right;
use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, thiserror::Error)]
#[error("{cause}")]
pub struct Advice {
    pub cause: String,
    /// Empty where there is nothing to do.
    pub cure: String,
}

impl Advice {
    pub fn new(cause: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { cause: cause.into(), cure: cure.into() }
    }

    pub fn fact(cause: impl Into<String>) -> Self {
        Self::new(cause, "")
    }

    /// The whole chain of an error, with the first cure found in it.
    pub fn of(error: &anyhow::Error) -> Self {
        let cure = error.downcast_ref::<Self>().map(|advice| advice.cure.clone());
        Self::new(format!("{error:#}"), cure.unwrap_or_default())
    }

    /// Tells of a panic that was caught, after what it has cost.
    pub(crate) fn of_panic(consequence: &str, panic: &(dyn std::any::Any + Send)) -> Self {
        let message = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
        Self::new(
            format!("{consequence}, through a bug in stackweave: {:.200}", message.unwrap_or("a panic")),
            "the rest of the profile is sound; please report the bug",
        )
    }

    /// Writes it to stderr, which may be closed.
    pub fn print(&self, level: &str) {
        use std::io::Write;
        let _ = writeln!(std::io::stderr(), "{}", self.render(level));
    }

    /// As lines for a terminal. The text may be the target's, so control characters are escaped.
    pub fn render(&self, level: &str) -> String {
        let lines = |text: &str| text.lines().map(crate::core::text::printable).collect::<Vec<_>>().join("\n    ");
        let help = if self.cure.is_empty() { String::new() } else { format!("\n  help: {}", lines(&self.cure)) };
        format!("{level}: {}{help}", lines(&self.cause))
    }
}

/// Returns an error with a cause and a cure, both format strings.
macro_rules! refuse {
    ($cause:literal, $cure:literal) => {
        return Err($crate::core::advice::Advice::new(format!($cause), format!($cure)).into())
    };
}
pub(crate) use refuse;
