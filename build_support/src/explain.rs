//! A plan as text for a person.

use std::fmt;

use crate::Plan;

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, component) in &self.components {
            writeln!(f, "{}: {}", name.title(), component.reason)?;
        }
        Ok(())
    }
}
