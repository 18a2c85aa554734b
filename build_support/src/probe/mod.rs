//! What the machine has.

use crate::{Host, Settings};

/// What the probes found.
#[derive(Clone, Debug, Default)]
pub struct Facts {}

/// Looks for every component that is not turned off.
pub fn probe(_host: &dyn Host, _settings: &Settings) -> Facts {
    Facts {}
}
