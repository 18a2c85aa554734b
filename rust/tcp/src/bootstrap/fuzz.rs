//! Damaged messages, and text that is no address. Nothing here is ever dialled.

use std::io::{self, Read};
use std::net::IpAddr;

use alcoll_core::{Error, ErrorKind};
use proptest::collection::vec;
use proptest::prelude::*;

use super::message::{ENTRY, Entry, Inbox, Introduction, LIMIT, Message};
use super::{Address, Place, Ports};

/// Gives `piece` bytes at a time, and blocks in between and at the end.
struct Trickle<'a> {
    rest: &'a [u8],
    piece: usize,
    is_blocked: bool,
}

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.is_blocked ^= true;
        if self.is_blocked || self.rest.is_empty() {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let len = buffer.len().min(self.piece);
        self.rest.read(&mut buffer[..len])
    }
}

/// The first message in `bytes`, and how many of them were read.
fn receive(bytes: &[u8], piece: usize, limit: usize) -> (io::Result<Option<Message>>, usize) {
    let (mut inbox, mut stream) = (
        Inbox::default(),
        Trickle {
            rest: bytes,
            piece,
            is_blocked: false,
        },
    );
    loop {
        let result = inbox.receive(&mut stream, limit);
        if !matches!(result, Ok(None)) || stream.rest.is_empty() {
            return (result, bytes.len() - stream.rest.len());
        }
    }
}

fn entry() -> impl Strategy<Value = Entry> {
    any::<(Option<IpAddr>, u16)>().prop_map(|(ip, port)| Entry(ip, port))
}

fn message() -> impl Strategy<Value = Message> {
    let text = prop_oneof![
        any::<String>(),
        (any::<char>(), 0..5000_usize).prop_map(|(it, n)| it.to_string().repeat(n))
    ];
    prop_oneof![
        any::<(u16, Option<IpAddr>, u64, Option<u64>, u64)>().prop_map(
            |(port, own, host, rival, settings)| {
                Message::Introduction(Introduction {
                    port,
                    own,
                    host,
                    rival,
                    settings,
                })
            }
        ),
        (any::<(usize, usize, [u8; 32], Option<IpAddr>)>(), entry()).prop_map(
            |((local_rank, local_size, nonce, outside), parent)| {
                Message::Welcome {
                    place: Place {
                        local_rank,
                        local_size,
                        nonce,
                    },
                    parent,
                    outside,
                }
            }
        ),
        vec(entry(), 0..20).prop_map(Message::Table),
        text.prop_map(|text| Message::failure(&Error::new(ErrorKind::Peer, text), 0)),
        Just(Message::Go),
    ]
}

proptest! {
    #[test]
    fn a_message_fits_the_limit_and_is_read_to_its_end(message in message(), piece in 1..200_usize) {
        let frame = message.frame();
        let (received, read) = receive(&frame.repeat(2), piece, LIMIT);
        prop_assert_eq!((received?, read), (Some(message), frame.len()));
    }

    #[test]
    fn an_entry_fits_its_share(entry in entry()) {
        let len = |count| Message::Table(vec![entry; count]).frame().len();
        prop_assert!(len(2) - len(1) <= ENTRY);
    }

    #[test]
    fn damage_never_makes_it_read_past_the_limit(
        message in message(), damage in vec(any::<(prop::sample::Index, u8)>(), 1..4), length: Option<u32>,
    ) {
        let mut bytes = message.frame();
        for (at, byte) in damage {
            *at.get_mut(&mut bytes) = byte;
        }
        bytes.splice(..4, length.map_or(bytes[..4].to_vec(), |it| it.to_le_bytes().into()));
        let stated = u32::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
        bytes.resize(2 * LIMIT, b' ');
        let (received, read) = receive(&bytes, 4096, LIMIT);
        prop_assert_eq!(read, if stated > LIMIT { 4 } else { 4 + stated });
        prop_assert!(stated <= LIMIT || received.is_err());
    }

    #[test]
    fn an_address_reads_back_as_itself(text in r"[\[\]:%.0-9a-f é-]{0,12}:[0-9]{1,5}") {
        if let Some(address) = Address::parse(&text) {
            prop_assert_eq!(Address::parse(&address.to_string()), Some(address));
        }
    }

    #[test]
    fn a_derived_port_is_in_its_range(low: u16, high: u16, seed: u64) {
        match Ports::parse(&format!("{low}-{high}")) {
            Ok(ports) => prop_assert!((low.max(1)..=high).contains(&ports.derive(seed))),
            Err(_) => prop_assert!(low == 0 || low > high),
        }
    }
}
