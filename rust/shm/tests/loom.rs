//! Loom models. Loom fails one on a data race, and on a lost wake-up, which is a deadlock here
//! because the modelled futex has no timeout.

#[path = "../src/protocol/bell.rs"]
mod bell;
#[path = "../src/protocol/ring.rs"]
mod ring;
#[path = "../src/protocol/steps.rs"]
mod steps;
#[path = "../src/protocol/tree.rs"]
mod tree;

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU32, AtomicU64, fence};
use loom::sync::{Arc, Condvar, Mutex};
use loom::thread;

use crate::bell::Bell;
use crate::ring::Cursors;
use crate::steps::Board;
use crate::tree::{Gate, Node, Tree};

#[derive(Default)]
struct Sleeper {
    bell: Bell,
    futex: (Mutex<()>, Condvar),
}

impl Sleeper {
    fn wait_until(&self, ready: impl Fn() -> bool) {
        while !ready() {
            let token = self.bell.arm();
            if !ready() {
                let guard = self.futex.0.lock().unwrap();
                if self.bell.0.load(Relaxed) == token {
                    drop(self.futex.1.wait(guard).unwrap());
                }
            }
        }
    }

    fn wake(&self) {
        if self.bell.disarm() {
            let _guard = self.futex.0.lock().unwrap();
            self.futex.1.notify_all();
        }
    }
}

#[derive(Default)]
struct Rank {
    flags: [AtomicU32; 2],
    payloads: [UnsafeCell<(usize, u32)>; 2],
    sleeper: Sleeper,
}

impl Board for Vec<Rank> {
    fn size(&self) -> usize {
        self.len()
    }

    fn flag(&self, rank: usize, step: u32) -> &AtomicU32 {
        &self[rank].flags[step as usize % 2]
    }

    fn wake(&self, rank: usize) {
        self[rank].sleeper.wake();
    }
}

fn check(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(model);
}

fn lockstep(size: usize, steps: &'static [u32]) {
    let board = Arc::new((0..size).map(|_| Rank::default()).collect::<Vec<_>>());
    let run = move |board: Arc<Vec<Rank>>, rank: usize| {
        for &step in steps {
            let payload = |rank: usize| &board[rank].payloads[step as usize % 2];
            // SAFETY: loom checks that the protocol keeps other ranks away.
            payload(rank).with_mut(|cell| unsafe { *cell = (rank, step) });
            board.post(rank, step);
            board.announce(rank, step);
            board[rank]
                .sleeper
                .wait_until(|| (0..size).all(|other| board.has_posted(other, step)));
            for other in 0..size {
                // SAFETY: as above.
                assert_eq!(payload(other).with(|cell| unsafe { *cell }), (other, step));
            }
        }
    };
    let spawn = |rank| {
        let board = board.clone();
        thread::spawn(move || run(board, rank))
    };
    let others: Vec<_> = (1..size).map(spawn).collect();
    run(board, 0);
    others.into_iter().for_each(|other| other.join().unwrap());
}

#[test]
fn two_ranks_reuse_their_flags_across_the_wrap() {
    check(2, || lockstep(2, &[u32::MAX - 1, u32::MAX, 0]));
}

#[test]
fn the_last_of_three_ranks_wakes_the_others() {
    check(2, || lockstep(3, &[1]));
}

/// Three ranks on two levels, with one node that is not full.
#[derive(Default)]
struct Forest {
    ranks: [Rank; 3],
    nodes: [Node; 3],
    gate: Gate,
}

impl Tree for Forest {
    const FAN: usize = 2;

    fn ranks(&self) -> usize {
        self.ranks.len()
    }

    fn node(&self, index: usize) -> &Node {
        &self.nodes[index]
    }

    fn gate(&self) -> &Gate {
        &self.gate
    }
}

#[test]
fn a_tree_passes_on_payloads_and_a_differing_word_and_is_then_clean() {
    check(1, || {
        let forest = Arc::new(Forest::default());
        let run = |forest: Arc<Forest>, rank: usize| {
            for (step, word, common) in [(1, 6 + (rank == 1) as u64, 0), (2, 9, 9)] {
                let payload = |rank: usize| &forest.ranks[rank].payloads[step as usize % 2];
                // SAFETY: loom checks that the protocol keeps other ranks away.
                payload(rank).with_mut(|cell| unsafe { *cell = (rank, step) });
                if forest.arrive(rank, step, word) {
                    fence(SeqCst);
                    forest.ranks.iter().for_each(|other| other.sleeper.wake());
                }
                (forest.ranks[rank].sleeper).wait_until(|| forest.gate.is_open(step));
                assert_eq!(forest.gate.word(), common);
                for other in 0..3 {
                    // SAFETY: as above.
                    assert_eq!(payload(other).with(|cell| unsafe { *cell }), (other, step));
                }
            }
        };
        let others = [1, 2].map(|rank| {
            let forest = forest.clone();
            thread::spawn(move || run(forest, rank))
        });
        run(forest, 0);
        others.into_iter().for_each(|other| other.join().unwrap());
    });
}

#[test]
fn the_lender_has_the_final_count_once_its_place_is_freed() {
    check(3, || {
        let cursors = Arc::new(Cursors::default());
        cursors.report_read(0);
        cursors.commit(cursors.end() + 1);
        let theirs = cursors.clone();
        let reader = thread::spawn(move || {
            [5, 9]
                .into_iter()
                .for_each(|bytes| theirs.report_read(bytes));
            theirs.release(1);
        });
        if cursors.space(2).1 == 2 {
            assert_eq!(cursors.reported_read(), 9);
        }
        reader.join().unwrap();
    });
}

#[test]
fn a_reader_that_has_seen_a_write_after_the_withdrawal_sees_that_too() {
    check(3, || {
        let shared = Arc::new(<(Cursors, AtomicU32)>::default());
        let theirs = shared.clone();
        let lender = thread::spawn(move || {
            theirs.0.withdraw();
            theirs.1.store(7, Relaxed);
        });
        let read = shared.1.load(Relaxed);
        assert!(shared.0.is_withdrawn() || read == 0);
        lender.join().unwrap();
    });
}

#[test]
fn a_ring_delivers_in_order_across_the_wrap() {
    const CAPACITY: usize = 2;
    check(3, || {
        let shared = Arc::new(<(Cursors, [UnsafeCell<u8>; CAPACITY], [Sleeper; 2])>::default());
        shared.0.start_at(u32::MAX);
        let theirs = shared.clone();
        let writer = thread::spawn(move || {
            let (cursors, bytes, sleepers) = &*theirs;
            for value in 1..=3 {
                sleepers[0].wait_until(|| cursors.space(CAPACITY).1 > 0);
                let (at, _) = cursors.space(CAPACITY);
                // SAFETY: loom checks that the protocol keeps the reader away.
                bytes[at as usize % CAPACITY].with_mut(|cell| unsafe { *cell = value });
                cursors.commit(at.wrapping_add(1));
                sleepers[1].wake();
            }
        });
        let (cursors, bytes, sleepers) = &*shared;
        for value in 1..=3 {
            sleepers[1].wait_until(|| cursors.content().1 > 0);
            let (at, _) = cursors.content();
            // SAFETY: loom checks that the protocol keeps the writer away.
            let byte = bytes[at as usize % CAPACITY].with(|cell| unsafe { *cell });
            assert_eq!(byte, value);
            cursors.release(at.wrapping_add(1));
            sleepers[0].wake();
        }
        writer.join().unwrap();
    });
}
