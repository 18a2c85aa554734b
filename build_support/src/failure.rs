//! The error that ends a build.

use std::fmt;

use crate::explain::tried_lines;
use crate::plan::Attempt;

/// Why the build cannot go on. It prints as the cause, the places tried, and the remedy.
#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    /// What is wrong.
    pub cause: String,
    /// Where the missing thing was looked for.
    pub tried: Vec<Attempt>,
    /// What to do about it.
    pub remedy: String,
}

impl Failure {
    /// A failure that involved no search.
    pub fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            cause: cause.into(),
            tried: Vec::new(),
            remedy: remedy.into(),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.cause)?;
        for line in tried_lines(self.tried.iter()) {
            writeln!(f, "  {line}")?;
        }
        f.write_str(&self.remedy)
    }
}

impl std::error::Error for Failure {}
