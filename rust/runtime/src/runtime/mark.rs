//! Tells the processes that a rank starts that its place in the job is taken, and what has become of it.
//!
//! The variable holds the rank's process id and [`place`]; once they are known, its local rank and size;
//! and after a regroup its rank and size.

use alcoll_core::{Result, mix_text};
use alcoll_launch::Identity;

use crate::frontend::Frontend;

const JOINED: &str = "_ALCOLL_JOINED";

pub fn place(identity: &Identity) -> u64 {
    let job = format!("{} {}", identity.size, identity.job);
    mix_text(identity.rank as u64, &job)
}

fn parts() -> Option<Vec<u64>> {
    let mark = std::env::var(JOINED).ok()?;
    mark.split(':').map(|part| part.parse().ok()).collect()
}

fn read(place: u64) -> Option<Vec<u64>> {
    parts().filter(|parts| parts.get(1) == Some(&place))
}

/// Whether another process has set it for that place.
pub fn is_anothers(place: u64) -> bool {
    read(place).is_some_and(|parts| parts[0] != u64::from(std::process::id()))
}

/// Corrects what the launcher says by what the rank has found.
pub fn correct(identity: &mut Identity) {
    let parts = read(place(identity)).unwrap_or_default();
    let fields = [
        &mut identity.local_rank,
        &mut identity.local_size,
        &mut identity.rank,
        &mut identity.size,
    ];
    for (field, &part) in fields.into_iter().zip(parts.iter().skip(2)) {
        *field = part as usize;
    }
}

/// Sets it for a place, with the rank's local rank and size or nothing.
pub fn set(frontend: &dyn Frontend, place: u64, found: &[usize]) -> Result<()> {
    let found: String = found.iter().map(|part| format!(":{part}")).collect();
    let mark = format!("{}:{place}{found}", std::process::id());
    frontend.set_variable(JOINED, Some(&mark))
}

/// For a rank that has regrouped. Its workers still get the launcher's place from their environment.
pub fn update(frontend: &dyn Frontend, now: &Identity) -> Result<()> {
    let found = [now.local_rank, now.local_size, now.rank, now.size];
    alcoll_launch::identify().map_or(Ok(()), |first| set(frontend, place(&first), &found))
}

pub fn clear(frontend: &dyn Frontend) -> Result<()> {
    frontend.set_variable(JOINED, None)
}
