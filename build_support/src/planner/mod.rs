//! From facts and settings to a plan.

use crate::{Facts, Failure, Plan, Settings};

/// Decides what to build. It fails only where something that the user asked for cannot be had.
pub fn plan(_facts: &Facts, _settings: &Settings) -> Result<Plan, Failure> {
    Ok(Plan::default())
}
