//! The view of the world from which an identity is worked out. Tests make up their own.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::{env, iter, process};

use super::EnvError;
use crate::procfs::{self, Stat};

/// A process and the variables that it was started with.
#[derive(Clone, Debug)]
pub(super) struct Process {
    pub stat: Stat,
    pub variables: HashMap<String, String>,
}

pub(super) trait Environment {
    /// The present value of a variable.
    fn lookup(&self, name: &str) -> Option<String>;

    fn pid(&self) -> u32;

    /// This process, its parent and so on, as far as they are visible.
    fn lineage(&self) -> &[Process];

    /// Scripts clear a variable by setting it to nothing, so that counts as unset.
    fn get(&self, name: &str) -> Option<String> {
        self.lookup(name).filter(|value| !value.is_empty())
    }

    fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// A variable that, if set, must be a number in `range`.
    fn number(
        &self,
        name: &'static str,
        range: RangeInclusive<usize>,
    ) -> Result<Option<usize>, EnvError> {
        let Some(value) = self.get(name) else {
            return Ok(None);
        };
        match value.trim().parse() {
            Ok(number) if range.contains(&number) => Ok(Some(number)),
            _ => Err(self.invalid(
                name,
                format!("a whole number from {} to {}", range.start(), range.end()),
            )),
        }
    }

    fn invalid(&self, name: &'static str, expected: String) -> EnvError {
        EnvError::Invalid {
            name,
            value: self.get(name).unwrap_or_default(),
            expected,
        }
    }

    fn missing(&self, found: &'static str, missing: &'static str) -> EnvError {
        EnvError::Missing {
            found,
            value: self.get(found).unwrap_or_default(),
            missing,
        }
    }

    /// `NAME=value` for each of `names` that is set, as a part of a job key.
    fn describe(&self, names: &[&str]) -> String {
        let pairs = names
            .iter()
            .filter_map(|name| Some(format!(" {name}={}", self.get(name)?)));
        pairs.collect()
    }

    /// Whether `process` started with the values that `names` have now.
    fn inherited_from(&self, process: &Process, names: &[&str]) -> bool {
        names
            .iter()
            .all(|&name| process.variables.get(name) == self.lookup(name).as_ref())
    }
}

/// The real thing. It reads /proc only when asked for the lineage.
#[derive(Default)]
pub(super) struct ThisProcess {
    lineage: OnceCell<Vec<Process>>,
}

impl Environment for ThisProcess {
    fn lookup(&self, name: &str) -> Option<String> {
        env::var_os(name).map(|value| value.to_string_lossy().into_owned())
    }

    fn pid(&self) -> u32 {
        process::id()
    }

    fn lineage(&self) -> &[Process] {
        // Ids that are reused during the walk could otherwise close a loop.
        const MAX_DEPTH: usize = 256;
        self.lineage.get_or_init(|| {
            iter::successors(Stat::read(self.pid() as i32), |stat| {
                Stat::read(stat.parent)
            })
            .take(MAX_DEPTH)
            .map(|stat| Process {
                variables: procfs::initial_environment(stat.pid),
                stat,
            })
            .collect()
        })
    }
}
