use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use super::*;

fn ticket(listener: &mut Listener, process: u64) -> Ticket {
    let terms = Terms {
        process,
        is_newcomer: false,
        min_ranks: 1,
        spans_hosts: false,
        secret: "secret".into(),
    };
    let text = listener.issue(terms, "job".into(), 0).unwrap();
    assert_eq!(listener.holder_of(&text), Some(process as usize));
    Ticket::parse(text.as_bytes()).unwrap()
}

fn pump(listener: &mut Listener) -> Vec<Heard> {
    let all = Vec::from_iter(listener.descriptors().map(|(fd, _)| fd.as_raw_fd()));
    all.into_iter().for_each(|fd| listener.pump(fd));
    listener.take_heard()
}

fn waiting(processes: impl IntoIterator<Item = u64>) -> Bulletin {
    Bulletin {
        waiting: (processes.into_iter().map(|it| (it, "x".repeat(500)))).collect(),
        founders: Vec::new(),
    }
}

fn pair() -> (Listener, Supervision) {
    let mut listener = Listener::new("job").unwrap();
    let rank = Supervision::with(ticket(&mut listener, 3)).unwrap();
    (listener, rank)
}

#[test]
fn each_world_is_heard_once_and_an_offer_ends_with_its_connection() {
    let (mut listener, rank) = pair();
    let other = Supervision::with(ticket(&mut listener, 4)).unwrap();
    rank.offer("card");
    rank.report(1, &[4, 3]);
    other.report(1, &[4, 3]);
    other.report(0, &[4]);
    let heard = [
        Heard::Offer(3, Some("card".into())),
        Heard::World(1, vec![4, 3]),
    ];
    assert_eq!(pump(&mut listener), heard);
    drop((rank, other));
    assert_eq!(pump(&mut listener), [Heard::Offer(3, None)]);
    assert_eq!(listener.descriptors().count(), 1);
}

#[test]
fn the_last_words_of_a_process_are_heard_though_it_was_never_accepted() {
    let (mut listener, rank) = pair();
    rank.report(0, &[3]);
    listener.revoke(3);
    assert_eq!(listener.take_heard(), [Heard::World(0, vec![3])]);
    assert_eq!(listener.descriptors().count(), 1);
}

#[test]
fn a_process_that_connects_late_is_told_all_and_only_its_own_retirement() {
    let mut listener = Listener::new("job").unwrap();
    let tickets = [3, 4].map(|process| ticket(&mut listener, process));
    listener.publish(waiting([7]));
    listener.retire(4);
    let ranks = tickets.map(|ticket| Supervision::with(ticket).unwrap());
    pump(&mut listener);
    let told = ranks.map(|rank| (rank.notices().waiting[0].0, rank.notices().is_retiring));
    assert_eq!(told, [(7, false), (7, true)]);
}

#[test]
fn whom_a_rank_has_admitted_waits_no_longer() {
    let (mut listener, rank) = pair();
    listener.publish(waiting([7, 8]));
    pump(&mut listener);
    rank.report(1, &[3, 7]);
    assert_eq!(rank.notices().waiting, waiting([8]).waiting);
}

#[test]
fn a_frozen_rank_holds_up_nothing_and_wakes_to_the_latest() {
    let (mut listener, rank) = pair();
    pump(&mut listener);
    (0..2000).for_each(|first| listener.publish(waiting(first..first + 20)));
    rank.notices();
    pump(&mut listener);
    assert_eq!(rank.notices().waiting, waiting(1999..2019).waiting);
}

#[test]
fn a_frozen_launcher_holds_up_nothing_and_wakes_to_the_latest() {
    let (mut listener, rank) = pair();
    let members = Vec::from_iter(0..1000);
    (0..1000).for_each(|epoch| rank.report(epoch, &members));
    rank.offer("card");
    assert!(pump(&mut listener).len() < 1000);
    rank.notices();
    let last = [
        Heard::World(999, members),
        Heard::Offer(3, Some("card".into())),
    ];
    assert!(pump(&mut listener).ends_with(&last));
}

#[test]
fn only_the_holder_of_a_valid_ticket_is_heard_or_told() {
    let mut listener = Listener::new("job").unwrap();
    listener.publish(waiting([7]));
    let (mut wrong, revoked) = (ticket(&mut listener, 3), ticket(&mut listener, 4));
    let address = SocketAddr::from_abstract_name(&wrong.address).unwrap();
    wrong.password.clone_from(&revoked.password);
    listener.revoke(4);
    let ranks = [wrong, revoked].map(|ticket| Supervision::with(ticket).unwrap());
    ranks.iter().for_each(|rank| rank.report(0, &[1]));
    let mut stray = UnixStream::connect_addr(&address).unwrap();
    stray.write_all(b"GET / HTTP/1.1\r\n").unwrap();
    assert_eq!(pump(&mut listener), []);
    assert!(ranks.iter().all(|it| it.notices() == Notices::default()));
    assert_eq!(stray.read(&mut [0]).unwrap(), 0);

    let silent = Vec::from_iter((0..200).map(|_| {
        pump(&mut listener);
        UnixStream::connect_addr(&address).unwrap()
    }));
    assert!(listener.descriptors().count() < silent.len());
}

#[test]
fn a_forked_child_neither_speaks_nor_takes_the_ranks_notices() {
    let (mut listener, mut rank) = pair();
    listener.retire(3);
    pump(&mut listener);
    rank.owner += 1;
    rank.offer("card");
    assert!(!rank.notices().is_retiring && pump(&mut listener).is_empty());
    rank.owner -= 1;
    assert!(rank.notices().is_retiring);
}
