//! Messages pair by tag, and one that cannot arrive is an error.

use std::sync::atomic::Ordering::SeqCst;

use alcoll_core::{ErrorKind, PeerStatus, lost};

use crate::calls::*;
use crate::job::{Job, Options};
use crate::network::Random;

/// More than travels with an envelope.
const LONG: usize = 2000;

#[test]
fn messages_are_taken_by_tag_in_any_order() {
    for seed in 0..70 {
        // With no messages in the data backend, the longest takes two chunks of the transport.
        let (is_carried, long) = (seed >= 50, if seed >= 50 { 10 * LONG } else { LONG });
        let main = move |world: Comm| async move {
            let mut random = Random(seed);
            let mut messages: Vec<_> = (0..12)
                .map(|value| (random.below(4) as u64, [0, 3, long][random.below(3)], value))
                .collect();
            if world.rank() == 0 {
                for (tag, len, value) in messages {
                    send(&world, 1, tag, len, value).await?;
                }
                return Ok(());
            }
            // The sort is stable, as the order within a tag is.
            messages.sort_by_key(|(tag, ..)| (tag + seed) % 4);
            for (tag, len, value) in messages {
                receive(&world, 0, tag, len, value).await?;
            }
            Ok(())
        };
        let mut job = Job::new(Options::new(2, seed), main);
        job.fabric.lacks_messages.store(is_carried, SeqCst);
        job.succeed();
    }
}

#[test]
fn a_message_that_does_not_fit_is_discarded() {
    for (sent, wanted) in [(3, 4), (3, LONG), (LONG, 3), (LONG, LONG + 1)] {
        let main = move |world: Comm| async move {
            if world.rank() == 0 {
                send(&world, 1, 0, sent, 1).await?;
                return send(&world, 1, 0, LONG, 2).await;
            }
            assert!(
                receive(&world, 0, 0, wanted, 1)
                    .await
                    .unwrap_err()
                    .is_harmless()
            );
            receive(&world, 0, 0, LONG, 2).await
        };
        Job::new(Options::new(2, 0), main).succeed();
    }
}

#[test]
fn a_receive_hears_that_any_rank_has_left_and_the_others_go_on() {
    for lingers in [true, false] {
        let main = |world: Comm| async move {
            let (rank, others) = (world.rank(), world.size() - 1);
            if rank == others {
                return Ok(());
            }
            let error = receive(&world, others, 0, 1, 0).await.unwrap_err();
            assert!(
                error.kind() == ErrorKind::Peer
                    && error.message().starts_with(&format!("rank {others} ")),
                "{error}"
            );
            send(&world, (rank + 1) % others, 0, 1, 7).await?;
            receive(&world, (rank + others - 1) % others, 0, 1, 7).await
        };
        Job::new(
            Options {
                lingers,
                ..Options::new(100, 8)
            },
            main,
        )
        .succeed();
    }
}

#[test]
fn a_message_that_comes_after_its_receiver_has_left_is_reported() {
    let main = |world: Comm| async move {
        if world.rank() == 33 {
            let mut polls = 0..200;
            sleep(|| polls.next().is_none()).await;
            send(&world, 0, 5, 1, 0).await?;
        }
        Ok(())
    };
    assert!(!lost::is_any());
    let mut job = Job::new(
        Options {
            lingers: true,
            ..Options::new(100, 9)
        },
        main,
    );
    job.succeed();
    job.run_until(|_| lost::is_any());
}

#[test]
fn a_send_to_any_rank_that_is_gone_fails_and_good_order_is_no_death() {
    for is_killed in [true, false] {
        let main = move |world: Comm| async move {
            // Ranks 0 and 45 are neighbours only in the pair.
            let pair = split(&world, world.rank() % 45, 0).await?;
            let copy = split(&world, 0, 0).await?;
            barrier(&pair).await?;
            if world.rank() == 45 {
                sleep(|| !is_killed).await;
            } else if world.rank() == 0 {
                let peers = copy.backend().peers();
                sleep(|| peers.status(45).is_some()).await;
                assert_eq!(
                    peers.status(45).and_then(PeerStatus::loss).is_some(),
                    is_killed
                );
                let error = send(&copy, 45, 0, 1, 0).await.unwrap_err();
                assert!(
                    error.message().starts_with(if is_killed {
                        "rank 45 died"
                    } else {
                        "rank 45 left"
                    }),
                    "{error}"
                );
            }
            Ok(())
        };
        let mut job = Job::new(Options::new(90, 10), main);
        job.run_until(|job| {
            job.outcomes[1..45]
                .iter()
                .chain(&job.outcomes[46..])
                .all(Option::is_some)
        });
        (0..100).for_each(|_| job.tick());
        job.kill(45);
        job.run_until(Job::has_ended);
        assert!(matches!(job.outcomes[0], Some(Ok(()))));
    }
}
