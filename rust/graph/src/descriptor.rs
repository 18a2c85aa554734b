//! All of a call but its tensors, as text that a graph carries in an attribute.

use std::fmt;

use alcoll_core::{Algorithm, Error, ErrorKind, Kind, Op, Result};

/// Saved graphs and compilation caches hold this text, so a new form needs a new word.
const FORM: &str = "v2";
/// It has no [`Place`], so it runs only until a regroup.
const FIRST_FORM: &str = "v1";

/// A call as it was traced.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Descriptor {
    /// Which call.
    pub kind: Kind,
    /// A portable algorithm in place of the backend's own.
    pub algorithm: Option<Algorithm>,
    /// See [`alcoll_core::Extras::structure`].
    pub structure: String,
    /// The communicator's name, which means the same in every run of a program.
    pub communicator: String,
    /// What the graph's shapes and constants may rest on.
    pub place: Place,
}

/// Where a call was traced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// In the communicator.
    pub rank: usize,
    /// Of the communicator.
    pub size: usize,
    /// The world's, since each world uses the same names again. None for the world itself.
    pub epoch: Option<u64>,
}

impl Place {
    fn read(text: &str) -> Option<Self> {
        let mut numbers = text.splitn(3, '/');
        Some(Self {
            rank: numbers.next()?.parse().ok()?,
            size: numbers.next()?.parse().ok()?,
            epoch: numbers.next().map(str::parse).transpose().ok()?,
        })
    }
}

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.rank, self.size)?;
        self.epoch.map_or(Ok(()), |epoch| write!(out, "/{epoch}"))
    }
}

/// The algorithms that a user may name for this kind of call.
pub fn portable_algorithms(kind: Kind) -> &'static [Algorithm] {
    match kind {
        Kind::Allreduce { .. } => &Algorithm::ALLREDUCE,
        Kind::Broadcast { .. } => &Algorithm::BROADCAST,
        _ => &[],
    }
}

impl Descriptor {
    /// The call of this name, if graphs can make it.
    pub fn kind(name: &str, op: Op, root: usize) -> Option<Kind> {
        [
            Kind::Allreduce { op },
            Kind::Broadcast { root },
            Kind::Allgather,
            Kind::ReduceScatter { op },
            Kind::Alltoall,
            Kind::Reduce { op, root },
            Kind::Barrier,
        ]
        .into_iter()
        .find(|kind| kind.name() == name)
    }

    /// Reads what `to_string` wrote.
    pub fn parse(text: &str) -> Result<Self> {
        Self::read(text).ok_or_else(|| {
            let problem = format!(
                "this alcoll cannot read the graph's call {text:.100}. Trace the graph again."
            );
            Error::new(ErrorKind::Value, problem)
        })
    }

    fn read(text: &str) -> Option<Self> {
        let (form, text) = text.split_once(' ')?;
        let has_place = [FIRST_FORM, FORM].iter().position(|&it| it == form)? == 1;
        let mut words = text.splitn(6 + usize::from(has_place), ' ');
        let (name, op, root) = (words.next()?, words.next()?, words.next()?);
        let op = Op::ALL.into_iter().find(|each| each.name() == op)?;
        let kind = Self::kind(name, op, root.parse().ok()?)?;
        let choices = portable_algorithms(kind);
        let algorithm = match words.next()? {
            "auto" => None,
            name => Some(*choices.iter().find(|each| each.name() == name)?),
        };
        let digits = words.next()?.strip_prefix('x')?;
        let byte = |at| u8::from_str_radix(digits.get(at..at + 2)?, 16).ok();
        let bytes: Option<_> = (0..digits.len()).step_by(2).map(byte).collect();
        Some(Self {
            kind,
            algorithm,
            structure: String::from_utf8(bytes?).ok()?,
            place: match has_place {
                true => Place::read(words.next()?)?,
                false => Place::default(),
            },
            communicator: words.next()?.to_owned(),
        })
    }
}

impl fmt::Display for Descriptor {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            out,
            "{FORM} {} {} {} {} x",
            self.kind.name(),
            self.kind.op().unwrap_or(Op::Sum).name(),
            self.kind.root().unwrap_or(0),
            self.algorithm.map_or("auto", Algorithm::name),
        )?;
        // Dict keys are the user's text, and this goes into MLIR's.
        for byte in self.structure.bytes() {
            write!(out, "{byte:02x}")?;
        }
        write!(out, " {} {}", self.place, self.communicator)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_is_read_and_written() {
        let text = "v2 allreduce avg 0 ring x7b27c3a9273a20007d 1/4/2 world/split3:-1";
        let descriptor = Descriptor {
            kind: Kind::Allreduce { op: Op::Avg },
            algorithm: Some(Algorithm::Ring),
            structure: "{'é': \0}".into(),
            communicator: "world/split3:-1".into(),
            place: Place {
                rank: 1,
                size: 4,
                epoch: Some(2),
            },
        };
        assert_eq!(Descriptor::parse(text).unwrap(), descriptor);
        assert_eq!(descriptor.to_string(), text);
        let first = "v1 allreduce avg 0 ring x7b27c3a9273a20007d world/split3:-1";
        let place = Place::default();
        assert_eq!(
            Descriptor::parse(first).unwrap(),
            Descriptor {
                place,
                ..descriptor
            }
        );
    }

    #[test]
    fn other_text_is_refused() {
        for text in [
            "",
            "v3 allreduce sum 0 auto x 0/1 world",
            "v2 send sum 0 auto x 0/1 world",
            "v2 broadcast sum 0 ring x 0/1 world",
            "v2 allreduce sum 0 auto x5 0/1 world",
            "v2 allreduce sum 0 auto xé0 0/1 world",
            "v2 allreduce sum 0 auto x 0 world",
            "v2 allreduce sum 0 auto x 0/1/2/3 world",
            "v2 allreduce sum 0 auto x 0/1",
        ] {
            assert!(Descriptor::parse(text).is_err(), "{text}");
        }
    }
}

#[cfg(test)]
mod fuzz {
    use proptest::prelude::*;

    use super::*;

    const NEARLY: &str = "v2 (allreduce|broadcast|reduce|barrier|send) (sum|avg|) [-+]?[0-9]{1,21} \
        (auto|ring|binomial_tree) x([0-7][0-9a-f]|[+é ]){0,3} [0-9](/[0-9]){0,3} \\PC{0,4}";

    proptest! {
        #[test]
        fn what_is_accepted_means_the_same_when_written_again(
            text in prop_oneof![NEARLY, "\\PC{0,200}"],
        ) {
            match Descriptor::parse(&text) {
                Ok(read) => prop_assert_eq!(Descriptor::parse(&read.to_string())?, read),
                Err(error) => prop_assert!(error.message().len() < 500),
            }
        }

        #[test]
        fn any_names_survive(structure: String, communicator: String, root: usize, epoch: Option<u64>) {
            let (kind, place) = (Kind::Broadcast { root }, Place { rank: 0, size: 1, epoch });
            let descriptor = Descriptor { kind, algorithm: None, structure, communicator, place };
            prop_assert_eq!(Descriptor::parse(&descriptor.to_string())?, descriptor);
        }
    }
}
