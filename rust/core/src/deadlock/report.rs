//! What a blocked rank tells the others, and its bytes.

use crate::call::signature::mix;
use crate::stall::Members;

/// What a call needs, in terms that the needed rank can check. Ranks are the communicator's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    /// Every rank has made this many collectives.
    Collective(u64),
    /// `from` has made more than `seen` sends to `to`.
    Message { from: usize, to: usize, seen: u64 },
    /// `to` takes in a message of `from`, which has made that many collectives.
    Room { from: usize, to: usize, made: u64 },
    /// These have begun to make the subgroup with that serial number.
    Subgroup(Members, u64),
}

/// A call that stands still.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Awaited {
    pub communicator: u64,
    pub condition: Condition,
    pub text: String,
}

/// The calls that must all end before one thread goes on.
pub(crate) type Wait = Vec<Awaited>;

/// Ranks that are in the same state have the same bytes, so those travel once.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Report {
    pub waits: Vec<Wait>,
    /// The keys of the calls that wait for this rank, ascending.
    pub withheld: Vec<u64>,
    /// The digest of the cycle that this rank has found itself in, or 0.
    pub confirmed: u64,
}

impl Awaited {
    fn words(&self) -> [u64; 5] {
        let (kind, from, to, count) = match self.condition {
            Condition::Collective(number) => (0, 0, 0, number),
            Condition::Message { from, to, seen } => (1, from, to, seen),
            Condition::Room { from, to, made } => (2, from, to, made),
            Condition::Subgroup(Members { first, last, step }, serial) => {
                (2 + step as u64, first, last, serial)
            }
        };
        [self.communicator, kind, from as u64, to as u64, count]
    }

    /// The same for all ranks that wait in one collective, and for no other call.
    pub fn key(&self) -> u64 {
        self.words().into_iter().fold(0, mix)
    }

    fn read(bytes: &mut &[u8]) -> Option<Self> {
        let (communicator, kind) = (word(bytes)?, word(bytes)?);
        let (from, to, count) = (word(bytes)? as usize, word(bytes)? as usize, word(bytes)?);
        let (seen, made) = (count, count);
        let condition = match kind {
            0 => Condition::Collective(count),
            1 => Condition::Message { from, to, seen },
            2 => Condition::Room { from, to, made },
            _ => {
                let (first, last, step) = (from, to, kind as usize - 2);
                Condition::Subgroup(Members { first, last, step }, count)
            }
        };
        let len = word(bytes)? as usize;
        Some(Self {
            communicator,
            condition,
            text: str::from_utf8(bytes.split_off(..len)?).ok()?.to_owned(),
        })
    }
}

fn word(bytes: &mut &[u8]) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.split_off(..8)?.first_chunk()?))
}

fn list<T>(bytes: &mut &[u8], read: impl Fn(&mut &[u8]) -> Option<T>) -> Option<Vec<T>> {
    (0..word(bytes)?).map(|_| read(bytes)).collect()
}

impl Report {
    pub fn calls(&self) -> impl Iterator<Item = &Awaited> {
        self.waits.iter().flatten()
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        let put = |bytes: &mut Vec<u8>, words: &[u64]| {
            bytes.extend(words.iter().flat_map(|word| word.to_le_bytes()));
        };
        put(&mut bytes, &[self.confirmed, self.withheld.len() as u64]);
        put(&mut bytes, &self.withheld);
        put(&mut bytes, &[self.waits.len() as u64]);
        for wait in &self.waits {
            put(&mut bytes, &[wait.len() as u64]);
            for call in wait {
                put(&mut bytes, &call.words());
                put(&mut bytes, &[call.text.len() as u64]);
                bytes.extend(call.text.bytes());
            }
        }
        bytes
    }

    /// Bytes that make no sense, like none at all, are from a rank that is not blocked.
    pub fn from_bytes(mut bytes: &[u8]) -> Option<Self> {
        let bytes = &mut bytes;
        let report = Self {
            confirmed: word(bytes)?,
            withheld: list(bytes, word)?,
            waits: list(bytes, |bytes| list(bytes, Awaited::read))?,
        };
        (bytes.is_empty() && !report.waits.is_empty()).then_some(report)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn call() -> impl Strategy<Value = Awaited> {
        let condition = (0..6_usize, 0..9_usize, 0..9_usize, any::<u64>());
        (any::<u64>(), condition, ".{0,9}").prop_map(|(communicator, (kind, from, to, n), text)| {
            let condition = match kind {
                0 => Condition::Collective(n),
                1 => Condition::Message { from, to, seen: n },
                2 => Condition::Room { from, to, made: n },
                step => Condition::Subgroup(
                    Members {
                        first: from,
                        last: to,
                        step,
                    },
                    n,
                ),
            };
            Awaited {
                communicator,
                condition,
                text,
            }
        })
    }

    proptest! {
        #[test]
        fn a_report_is_read_whole_or_not_at_all(
            waits in vec(vec(call(), 1..3), 1..3),
            withheld in vec(any::<u64>(), 0..3),
            confirmed: u64,
            (at, byte) in (any::<usize>(), any::<u8>()),
        ) {
            let report = Report { waits, withheld, confirmed };
            let mut bytes = report.to_bytes();
            let at = at % bytes.len();
            prop_assert_eq!(Report::from_bytes(&bytes), Some(report));
            prop_assert_eq!(Report::from_bytes(&bytes[..at]), None);
            bytes[at] = byte;
            if let Some(changed) = Report::from_bytes(&bytes) {
                prop_assert_eq!(changed.to_bytes().len(), bytes.len());
            }
        }
    }
}
