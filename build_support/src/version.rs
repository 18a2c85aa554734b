//! Dotted version numbers.

use std::fmt;

/// A dotted version number. Versions order by their parts.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub Vec<u32>);

impl Version {
    /// The version that `text` starts with: 3.4 for `3.4a2`.
    pub fn parse(text: &str) -> Option<Self> {
        let digits = text
            .split(|c: char| !c.is_ascii_digit() && c != '.')
            .next()?;
        let parts: Vec<u32> = digits.split('.').map_while(|p| p.parse().ok()).collect();
        (!parts.is_empty()).then_some(Self(parts))
    }

    /// The version that follows the first `marker` in `text`.
    pub fn after(text: &str, marker: &str) -> Option<Self> {
        Self::parse(text.split_once(marker)?.1)
    }

    /// One part, counted from 0. A missing part is 0.
    pub fn part(&self, index: usize) -> u32 {
        self.0.get(index).copied().unwrap_or(0)
    }

    /// The first part.
    pub fn major(&self) -> u32 {
        self.part(0)
    }

    /// The first two parts.
    pub fn release(&self) -> (u32, u32) {
        (self.part(0), self.part(1))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<String> = self.0.iter().map(u32::to_string).collect();
        f.write_str(&parts.join("."))
    }
}
