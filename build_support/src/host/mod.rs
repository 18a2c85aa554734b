//! The one view of the machine that settings and probes have.

/// Everything that may be asked of the machine.
pub trait Host {}

/// The machine that this process runs on.
#[derive(Debug, Default)]
pub struct RealHost {}

impl RealHost {
    /// A view with this process's environment.
    pub fn new() -> Self {
        Self {}
    }
}

impl Host for RealHost {}
