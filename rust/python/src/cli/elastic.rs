//! `--min-ranks`, `--max-restarts` and `--discover`, as the command line has settled them.

use std::ffi::OsString;

use alcoll_launch::ssh::Discover;
use alcoll_launch::{Elasticity, Site};
use pyo3::prelude::*;

/// `alcoll._cli.elastic.Elasticity`.
#[derive(FromPyObject)]
pub struct Elastic {
    min_ranks: usize,
    max_ranks: usize,
    max_restarts: usize,
    listing: Vec<(String, bool, usize)>,
    discover: Option<(OsString, Option<usize>)>,
}

impl Elastic {
    pub fn limits(&self) -> Elasticity {
        Elasticity {
            min_ranks: self.min_ranks,
            max_ranks: self.max_ranks,
            max_restarts: self.max_restarts,
        }
    }

    pub fn listing(&self) -> Vec<(Site, usize)> {
        self.listing.iter().cloned().map(with_site).collect()
    }

    pub fn discover(&self) -> Option<Discover> {
        (self.discover.clone()).map(|(command, per_host)| Discover { command, per_host })
    }
}

pub fn with_site<T>((name, is_here, other): (String, bool, T)) -> (Site, T) {
    (Site { name, is_here }, other)
}
