//! What the user asked for.

use crate::{Failure, Host};

/// The build settings, checked.
#[derive(Clone, Debug, Default)]
pub struct Settings {}

impl Settings {
    /// Reads the settings from the environment of `host`.
    pub fn read(_host: &dyn Host) -> Result<Self, Failure> {
        Ok(Self {})
    }
}
