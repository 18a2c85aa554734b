//! Finds ranks that are blocked on each other, across communicators and messages.
//!
//! A rank is *blocked* when every thread that may make a call waits, with no limit, for one that
//! stands still. It then publishes a *report* of those calls. It also checks other ranks' calls
//! against its own counts, and reports those that it *withholds*: they cannot end before it makes a
//! further call. Ranks whose every wait is withheld by one of them are *stuck*, since the first to
//! go on would need another to have gone on before.
//!
//! That holds however old the reports are, unless a signal or a timeout has ended a wait. So in a
//! second round the ranks of a cycle each confirm that they are still in it, having seen the rest.

mod detector;
mod explanation;
mod graph;
mod report;

pub(crate) use detector::{Detector, Finding};
pub(crate) use report::{Awaited, Condition, Wait};
