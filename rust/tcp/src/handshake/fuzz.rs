//! Handshakes that are cut into pieces, damaged, replayed and reflected.

use std::collections::VecDeque;

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

/// All that each role sends.
const SENT: [usize; 2] = [HELLO + CLAIM + PROOF, HELLO + PROOF];

/// A socket that moves `piece` bytes at a time, and blocks at every other attempt.
#[derive(Default)]
struct Socket {
    arrived: VecDeque<u8>,
    sent: Vec<u8>,
    piece: usize,
    is_blocked: bool,
}

impl Socket {
    fn take(&mut self, most: usize) -> io::Result<usize> {
        self.is_blocked ^= true;
        match most.min(self.piece) {
            len if len > 0 && !self.is_blocked => Ok(len),
            _ => Err(ErrorKind::WouldBlock.into()),
        }
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.take(buffer.len().min(self.arrived.len()))?;
        self.arrived.read(&mut buffer[..len])
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = self.take(bytes.len())?;
        self.sent.write(&bytes[..len])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct End {
    handshake: Handshake,
    socket: Socket,
    outcome: io::Result<Option<[u64; 2]>>,
}

impl End {
    fn new(handshake: Handshake, piece: usize) -> Self {
        let socket = Socket {
            piece,
            ..Socket::default()
        };
        Self {
            handshake,
            socket,
            outcome: Ok(None),
        }
    }

    /// Unlike a real caller it goes on after a refusal, so that a slow socket gets that out too.
    fn hear(&mut self, bytes: &[u8]) {
        self.socket.arrived.extend(bytes);
        for _ in 0..4 * HELLO / self.socket.piece + 8 {
            self.outcome = self.handshake.advance(&mut self.socket);
        }
    }

    fn claim(&self) -> Option<[u64; 2]> {
        *self.outcome.as_ref().ok()?
    }

    fn refusal(&self) -> Option<Refusal> {
        let error = self.outcome.as_ref().err()?;
        Refusal::of(error).filter(|_| error.kind() == ErrorKind::PermissionDenied)
    }
}

/// `damage` gets the sender's role and a byte's position, and gives the bits to flip.
fn shake(
    keys: [&Key; 2],
    claim: [u64; 2],
    piece: usize,
    damage: impl Fn(usize, usize) -> u8,
) -> [End; 2] {
    let mut ends = [
        Handshake::dialling(keys[0], claim),
        Handshake::accepting(keys[1]),
    ]
    .map(|handshake| End::new(handshake, piece));
    let mut carried = [0; 2];
    for from in [1, 0, 1, 0, 1] {
        let sent = ends[from]
            .socket
            .sent
            .iter()
            .enumerate()
            .skip(carried[from]);
        let mut bytes: Vec<_> = sent.map(|(at, byte)| byte ^ damage(from, at)).collect();
        carried[from] += bytes.len();
        if carried[from] == SENT[from] && !bytes.is_empty() {
            bytes.extend(b"data");
        }
        ends[1 - from].hear(&bytes);
    }
    ends
}

fn key() -> Key {
    Key::new(b"secret", "job")
}

proptest! {
    #[test]
    fn ends_with_one_key_agree_and_leave_what_follows(claim: [u64; 2], piece in 1..80_usize) {
        for end in shake([&key().derive(b"1"), &key().derive(b"1")], claim, piece, |_, _| 0) {
            prop_assert_eq!(end.claim(), Some(claim));
            prop_assert_eq!(end.socket.arrived, b"data");
        }
    }

    #[test]
    fn both_ends_learn_why_their_keys_differ(claim: [u64; 2], piece in 1..80_usize, case in 0..3_usize) {
        let (other, refusal) = [
            (Key::new(b"secret", "other"), Refusal::OtherJob),
            (Key::new(b"other", "job"), Refusal::OtherSecret { claim }),
            (key().derive(b""), Refusal::OtherSecret { claim }),
        ][case].clone();
        for end in shake([&key(), &other], claim, piece, |_, _| 0) {
            prop_assert_eq!(end.refusal(), Some(refusal));
        }
    }

    #[test]
    fn no_damaged_byte_passes(from in 0..2_usize, at: prop::sample::Index, bits in 1..=255_u8) {
        let damaged = (from, at.index(SENT[from]));
        let [dialler, acceptor] =
            shake([&key(), &key()], [1, 2], 64, |from, at| bits * u8::from((from, at) == damaged));
        prop_assert_eq!(dialler.claim(), None);
        // The acceptor has ended by the time that its own proof is damaged.
        prop_assert_eq!(acceptor.claim().is_some(), from == 1 && damaged.1 >= HELLO);
    }

    #[test]
    fn noise_gets_no_proof_and_is_read_only_so_far(start in 0..=HELLO, noise in vec(any::<u8>(), 0..300)) {
        let [dialler, _] = shake([&key(), &key()], [1, 2], 64, |_, _| 0);
        let mut end = End::new(Handshake::accepting(&key()), 64);
        end.hear(&[&dialler.socket.sent[..start], &noise].concat());
        prop_assert_eq!(end.claim(), None);
        prop_assert!(end.socket.sent.iter().skip(HELLO).all(|&byte| byte == 0));
        prop_assert!(start + noise.len() - end.socket.arrived.len() <= SENT[0]);
    }
}

#[test]
fn a_replay_is_refused() {
    let [dialler, acceptor] = shake([&key(), &key()], [1, 2], 64, |_, _| 0);
    let fresh = [
        Handshake::accepting(&key()),
        Handshake::dialling(&key(), [1, 2]),
    ];
    for (handshake, recorded) in fresh.into_iter().zip([dialler, acceptor]) {
        let mut end = End::new(handshake, 64);
        end.hear(&recorded.socket.sent);
        assert_eq!(end.refusal(), Some(Refusal::OtherSecret { claim: [1, 2] }));
    }
}

#[test]
fn a_diallers_own_proof_is_refused() {
    let mut end = End::new(Handshake::dialling(&key(), [1, 2]), 64);
    end.hear(&[]);
    end.hear(&end.socket.sent.clone());
    end.hear(&end.socket.sent.clone()[HELLO + CLAIM..]);
    assert_eq!(end.refusal(), Some(Refusal::OtherSecret { claim: [1, 2] }));
}

#[test]
fn another_program_is_known_by_its_first_byte() {
    let mut end = End::new(Handshake::accepting(&key()), 64);
    end.hear(b"G");
    assert_eq!(end.outcome.unwrap_err().kind(), ErrorKind::InvalidData);
    assert!(end.socket.sent.is_empty());
}
