//! Dealing ranks out to hosts.

use super::{HostError, Hosts, MAX_RANKS, refuse};

/// Which host each rank runs on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RankMap {
    /// The hosts that have ranks, in the order of their first ranks.
    pub hosts: Vec<String>,
    /// Consecutive ranks on one host, from rank 0 on: an index into `hosts`, and how many.
    pub blocks: Vec<(usize, usize)>,
    /// The index of this host, if it has ranks.
    pub here: Option<usize>,
}

impl Hosts {
    /// Fills the slots in order with `size` ranks, or all of them. With `per_host`, every host has
    /// that many slots, and they are consecutive.
    pub fn layout(
        &self,
        size: Option<usize>,
        per_host: Option<usize>,
    ) -> Result<RankMap, HostError> {
        let origin = &self.origin;
        let slots = per_host.map_or(self.slots, |each| each.saturating_mul(self.hosts.len()));
        let size = size.unwrap_or(slots);
        if !(1..=MAX_RANKS).contains(&size) {
            refuse!("a job may have from 1 to 1,000,000 ranks, not {size}");
        }
        if size > slots {
            let given = per_host.map_or(String::new(), |each| format!(" at --ppn {each}"));
            refuse!(
                "too few slots: {size} ranks were asked for, but {origin} has {slots}{given}\n\
                 Lower -n, add hosts, or give each host more slots, as with --ppn {}.",
                size.div_ceil(self.hosts.len())
            );
        }
        let Some(each) = per_host else {
            return Ok(self.fill(size, self.mentions.iter().copied()));
        };
        for (host, first) in self.hosts.iter().zip((0..size).step_by(each)) {
            if host.has_limit && each.min(size - first) > host.most {
                refuse!(
                    "too few slots: --ppn is {each}, but {origin} allows {} on {}",
                    host.most,
                    host.name
                );
            }
        }
        Ok(self.fill(size, (0..self.hosts.len()).map(|index| (index, each))))
    }

    /// Each host's name, whether it is this one, and how many ranks it may have.
    pub(crate) fn slots(
        &self,
        per_host: Option<usize>,
    ) -> impl Iterator<Item = (&str, bool, usize)> {
        let mut counts = vec![0; self.hosts.len()];
        (self.mentions.iter()).for_each(|&(host, count)| counts[host] += count);
        self.hosts.iter().enumerate().map(move |(index, host)| {
            let slots = match per_host {
                Some(each) if host.has_limit => each.min(host.most),
                each => each.unwrap_or(counts[index]),
            };
            (host.name.as_str(), self.here == Some(index), slots)
        })
    }

    fn fill(&self, mut left: usize, slots: impl Iterator<Item = (usize, usize)>) -> RankMap {
        let mut layout = RankMap::default();
        let mut indices = vec![None; self.hosts.len()];
        for (host, count) in slots {
            let count = count.min(left);
            if count == 0 {
                continue;
            }
            left -= count;
            let index = *indices[host].get_or_insert_with(|| {
                layout.hosts.push(self.hosts[host].name.clone());
                layout.hosts.len() - 1
            });
            match layout.blocks.last_mut() {
                Some((last, ranks)) if *last == index => *ranks += count,
                _ => layout.blocks.push((index, count)),
            }
        }
        layout.here = self.here.and_then(|host| indices[host]);
        layout
    }
}
