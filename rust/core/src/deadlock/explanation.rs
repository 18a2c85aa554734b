//! The text of a deadlock's error.

use std::collections::HashMap;
use std::fmt::Write;

use super::graph::Stuck;
use super::report::{Awaited, Condition};
use crate::name_ranks;

/// The most bytes of calls. With the rest, the text fits a failure's record in shared memory.
const SHOWN: usize = 1300;
/// The most runs of ranks in one list.
const RUNS: usize = 5;

/// [`name_ranks`], of a bounded length.
fn name_some(ranks: &[usize]) -> String {
    let runs = ranks.chunk_by(|a, b| a + 1 == *b).take(RUNS);
    match ranks.split_at(runs.map(<[_]>::len).sum()) {
        (shown, []) => name_ranks(shown),
        (shown, rest) => format!("{} and {} more", name_ranks(shown), rest.len()),
    }
}

/// Names the calls of the stuck ranks that have to do with `rank`.
pub(super) fn explain(stuck: &Stuck<'_>, rank: usize) -> String {
    let reports = stuck.around(rank);
    let mut groups: Vec<(&Awaited, Vec<usize>)> = Vec::new();
    let mut places = HashMap::new();
    for (&rank, report) in &reports {
        for call in report.calls().filter(|it| stuck.holders_of(it).is_some()) {
            let place = *places.entry((call.key(), &call.text)).or_insert_with(|| {
                groups.push((call, Vec::new()));
                groups.len() - 1
            });
            let ranks = &mut groups[place].1;
            ranks.extend((ranks.last() != Some(&rank)).then_some(rank));
        }
    }

    let all: Vec<_> = reports.into_keys().collect();
    let mut text = match all.len() {
        1 => format!("deadlock: {} waits for itself\n", name_some(&all)),
        _ => format!("deadlock: {} wait for each other\n", name_some(&all)),
    };
    let line = |(call, ranks): &(&Awaited, Vec<usize>), width: usize| {
        let holders = stuck.holders_of(call).into_iter().flatten();
        let holders = name_some(&holders.copied().collect::<Vec<_>>());
        let label = name_some(ranks) + ":";
        format!("  {label:width$} {}, waits for {holders}\n", call.text)
    };
    let label_len = |(_, ranks): &(_, Vec<usize>)| name_some(ranks).len() + 1;
    let width = groups.iter().take(16).map(label_len).max().unwrap_or(0);
    for (index, group) in groups.iter().enumerate() {
        let line = line(group, width);
        if index > 1 && text.len() + line.len() > SHOWN {
            let _ = writeln!(text, "  and {} more calls", groups.len() - index);
            break;
        }
        text.push_str(&line);
    }

    let has = |is: fn(&Condition) -> bool| groups.iter().any(|(call, _)| is(&call.condition));
    let remedies = [
        has(|it| matches!(it, Condition::Collective(_) | Condition::Subgroup(..))).then_some(
            "Every rank must make its blocking calls in the same order, across all communicators. In training, give every rank the same number of batches.",
        ),
        has(|it| matches!(it, Condition::Message { .. })).then_some(
            "A recv waits for its send: send first, or use sendrecv or async_op=True.",
        ),
        has(|it| matches!(it, Condition::Room { .. })).then_some(
            "Past 64 MiB of unreceived messages, a send waits for its recv: receive first, or use async_op=True.",
        ),
    ];
    text + &remedies
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join("\n")
}
