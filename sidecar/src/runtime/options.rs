//! What the user has asked of the runtimes that have options.

use std::any::Any;
use std::fmt::Debug;
use std::panic::{RefUnwindSafe, UnwindSafe};

use anyhow::Result;

use crate::core::source::Probes;

/// One runtime's options.
pub trait OwnSettings: Any + Debug + Send + Sync + RefUnwindSafe + UnwindSafe {
    /// Refuses what cannot go together.
    fn check(&self, probes: &Probes) -> Result<()>;

    fn boxed(&self) -> Box<dyn OwnSettings>;
}

/// Each runtime finds its own by their type.
#[derive(Debug, Default)]
pub struct Settings(Vec<Box<dyn OwnSettings>>);

impl Clone for Settings {
    fn clone(&self) -> Self {
        Self(self.0.iter().map(|own| own.boxed()).collect())
    }
}

impl Settings {
    pub fn of(own: impl OwnSettings) -> Self {
        Self(vec![Box::new(own)])
    }

    pub fn get<T: OwnSettings + Clone + Default>(&self) -> T {
        self.0.iter().find_map(|own| (&**own as &dyn Any).downcast_ref()).cloned().unwrap_or_default()
    }

    pub fn change<T: OwnSettings + Clone + Default>(&mut self, change: impl FnOnce(&mut T)) {
        let mut own = self.get();
        change(&mut own);
        self.0.retain(|other| !(&**other as &dyn Any).is::<T>());
        self.0.push(Box::new(own));
    }

    pub fn check(&self, probes: &Probes) -> Result<()> {
        self.0.iter().try_for_each(|own| own.check(probes))
    }
}
