//! Whether each rank can have a core to itself, which decides how a blocked rank waits.

use std::time::{Duration, Instant};

use alcoll_core::{SpinPolicy, cpu_quota};
use rustix::thread::{CpuSet, sched_getaffinity};

/// A few microseconds' worth of looks at a flag.
const BRIEF_LOOKS: u32 = 128;

const WORDS: usize = CpuSet::MAX_CPU / 64;

/// The CPU time that one rank may use.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Allowance {
    mask: [u64; WORDS],
    /// The cgroup's quota in cores; infinite if it has none.
    quota: f64,
}

/// How the ranks of a host fit on its cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fit {
    /// A core for each.
    Roomy,
    /// Ranks take turns on cores, so a waiting one must hand its core over.
    Crowded,
    /// Waiting on a core would use up the quota that working ranks need.
    Throttled,
}

impl Allowance {
    pub fn of_this_thread() -> Self {
        let set = sched_getaffinity(None).ok();
        let mut mask = [0; WORDS];
        for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_none_or(|set| set.is_set(cpu))) {
            mask[cpu / 64] |= 1 << (cpu % 64);
        }
        Self {
            mask,
            quota: cpu_quota(),
        }
    }

    fn cores(&self) -> usize {
        self.mask
            .iter()
            .map(|word| word.count_ones() as usize)
            .sum()
    }

    fn lies_within(&self, other: &Self) -> bool {
        self.mask
            .iter()
            .zip(&other.mask)
            .all(|(ours, theirs)| ours & !theirs == 0)
    }
}

impl Fit {
    pub fn of(ranks: &[Allowance]) -> Self {
        let mut union = ranks[0];
        for rank in ranks {
            union
                .mask
                .iter_mut()
                .zip(rank.mask)
                .for_each(|(word, theirs)| *word |= theirs);
            union.quota = union.quota.min(rank.quota);
        }
        let overfull = |set: &Allowance| {
            ranks.iter().filter(|rank| rank.lies_within(set)).count() > set.cores()
        };
        if union.quota < ranks.len().min(union.cores()) as f64 {
            Self::Throttled
        } else if overfull(&union) || ranks.iter().any(overfull) {
            Self::Crowded
        } else {
            Self::Roomy
        }
    }

    /// Waits for as long as ranks that keep pace can be apart. Tells whether that was enough.
    #[inline(always)]
    pub fn wait_briefly(self, mut is_ready: impl FnMut() -> bool) -> bool {
        let (mut looks, mut started) = (0, None);
        while !is_ready() {
            looks += 1;
            match self {
                Self::Roomy if looks < BRIEF_LOOKS => std::hint::spin_loop(),
                Self::Crowded
                    if started.get_or_insert_with(Instant::now).elapsed()
                        < self.spin_policy().yielding =>
                {
                    std::thread::yield_now()
                }
                _ => return false,
            }
        }
        true
    }

    pub fn spin_policy(self) -> SpinPolicy {
        let (spin, yielding) = match self {
            Self::Roomy => (50, 1000),
            Self::Crowded => (0, 200),
            Self::Throttled => (0, 0),
        };
        SpinPolicy {
            spin: Duration::from_micros(spin),
            yielding: Duration::from_micros(yielding),
        }
    }
}

impl std::fmt::Display for Fit {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(match self {
            Self::Roomy => "each rank has a core, so waits spin first",
            Self::Crowded => "ranks share cores, so waits yield first",
            Self::Throttled => "the cgroup's CPU quota is short, so waits sleep at once",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fit(masks: &[u64], quota: f64) -> Fit {
        let allowance = |&first| Allowance {
            mask: std::array::from_fn(|word| if word == 0 { first } else { 0 }),
            quota,
        };
        Fit::of(&masks.iter().map(allowance).collect::<Vec<_>>())
    }

    #[test]
    fn affinity_and_quota_decide_the_fit() {
        assert_eq!(fit(&[0b11, 0b11], f64::INFINITY), Fit::Roomy);
        assert_eq!(fit(&[0b01, 0b10], 2.0), Fit::Roomy);
        assert_eq!(fit(&[0b11, 0b11, 0b11], f64::INFINITY), Fit::Crowded);
        assert_eq!(fit(&[0b01, 0b01, 0b1110], f64::INFINITY), Fit::Crowded);
        assert_eq!(fit(&[0b11, 0b11, 0b11], 2.0), Fit::Crowded);
        assert_eq!(fit(&[0b01, 0b10], 1.5), Fit::Throttled);
    }
}
