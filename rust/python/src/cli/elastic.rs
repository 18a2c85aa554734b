//! `--min-ranks`, `--max-restarts` and `--discover`, as the command line has settled them.

use std::ffi::OsString;
use std::time::Duration;

use alcoll_launch::ssh::Discover;
use alcoll_launch::{Cooldown, Elasticity, Site};
use pyo3::prelude::*;

/// `alcoll._cli.elastic.Elasticity`.
#[derive(FromPyObject)]
pub struct Elastic {
    min_ranks: usize,
    max_ranks: usize,
    max_restarts: Option<usize>,
    listing: Vec<(String, bool, usize)>,
    discover: Option<(OsString, Option<usize>)>,
    default_slots: Option<usize>,
    max_regroups: Option<u64>,
    wait_for_slots: f64,
    cooldown: Option<(f64, f64)>,
}

impl Elastic {
    pub fn limits(&self) -> Elasticity {
        Elasticity {
            min_ranks: self.min_ranks,
            max_ranks: self.max_ranks,
            max_restarts: self.max_restarts.unwrap_or(usize::MAX),
            max_regroups: self.max_regroups,
            wait_for_slots: duration(self.wait_for_slots),
            cooldown: self.cooldown.map(|(first, longest)| Cooldown {
                first: duration(first),
                longest: duration(longest),
            }),
        }
    }

    pub fn listing(&self) -> Vec<(Site, usize)> {
        self.listing.iter().cloned().map(with_site).collect()
    }

    pub fn discover(&self) -> Option<Discover> {
        (self.discover.clone()).map(|(command, per_host)| Discover {
            command,
            per_host,
            default_slots: self.default_slots,
        })
    }
}

/// Infinity is for ever.
pub fn duration(seconds: f64) -> Duration {
    alcoll_core::timeout_from_seconds(seconds).unwrap_or_default()
}

pub fn with_site<T>((name, is_here, other): (String, bool, T)) -> (Site, T) {
    (Site { name, is_here }, other)
}
