//! How a call is compared across ranks, and how it reads in a message.

use std::fmt::Write;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use crate::error::UNCHANGED;
use crate::{Call, DType, Device, Element, Error, ErrorKind, Extras, Kind, Tensor, name_ranks};

/// The longest description that ranks exchange, and how much of one a message shows.
const EXCHANGED: usize = 256 << 10;
const SHOWN: usize = 240;

/// Ends the description of a rank on which other threads have made collectives.
const THREADED: &str = "\t(threads)";

// How far the comparison has come. A backend that does not say stays at the first.
const UNKNOWN: u8 = 0;
const COMPARING: u8 = 1;
const AGREED: u8 = 2;

/// Who says what in one collective.
pub struct CallSignature<'a> {
    /// Equal on all ranks when they make the same call.
    pub fingerprint: u64,
    /// Why this rank refused its own arguments, if it did. A backend sends the description with
    /// the fingerprint, since the rank may exit before its peers arrive.
    pub(crate) rejection: Option<&'a str>,
    pub(crate) call: &'a Call,
    pub(crate) sequence: u64,
    pub(crate) communicator: &'a str,
    pub(crate) is_compared: bool,
    pub(crate) is_threaded: bool,
    comparison: AtomicU8,
}

impl<'a> CallSignature<'a> {
    /// The fingerprint of a call that a rank refused, and of no other.
    pub const REJECTED: u64 = 0;

    #[inline]
    pub(crate) fn new(
        call: &'a Call,
        rejection: Option<&'a str>,
        sequence: u64,
        communicator: &'a str,
    ) -> Self {
        let fingerprint = match rejection {
            Some(_) => Self::REJECTED,
            None => fingerprint_in_turn(call, sequence),
        };
        Self {
            fingerprint,
            rejection,
            call,
            sequence,
            communicator,
            is_compared: false,
            is_threaded: false,
            comparison: UNKNOWN.into(),
        }
    }

    /// For what backends ask of each other while they connect.
    pub fn at_start() -> Self {
        static CALL: LazyLock<Box<Call>> = LazyLock::new(|| Call::new(Kind::Dup));
        Self::new(&CALL, None, 0, "world")
    }

    /// The same signature, for the further stages of a call that the ranks have compared.
    pub fn compared(&self) -> Self {
        Self {
            is_compared: true,
            ..self.with_fingerprint(self.fingerprint)
        }
    }

    pub(crate) fn with_fingerprint(&self, fingerprint: u64) -> Self {
        Self {
            fingerprint,
            comparison: UNKNOWN.into(),
            ..*self
        }
    }

    /// For a backend, before it compares. Until [`agreed`](Self::agreed), a failure is known to have
    /// left the outputs alone.
    #[inline]
    pub fn comparing(&self) {
        if self.comparison.load(Relaxed) == UNKNOWN {
            self.comparison.store(COMPARING, Relaxed);
        }
    }

    /// For a backend, once it has found the signatures equal.
    #[inline]
    pub fn agreed(&self) {
        self.comparison.store(AGREED, Relaxed);
    }

    pub(crate) fn is_comparing(&self) -> bool {
        self.comparison.load(Relaxed) == COMPARING
    }

    /// Whether a backend may skip a comparison that costs it anything.
    pub fn is_compared(&self) -> bool {
        self.is_compared
    }

    /// What this rank said.
    pub fn call(&self) -> &'a Call {
        self.call
    }

    /// This rank's side of the call for [`mismatch`](Self::mismatch), in at most 256 KiB.
    pub fn describe(&self) -> String {
        self.describe_call() + if self.is_threaded { THREADED } else { "" }
    }

    /// The same, for a person.
    pub fn describe_call(&self) -> String {
        let text = self
            .rejection
            .map_or_else(|| self.call.describe(), str::to_owned);
        clip(&text, 0, EXCHANGED - THREADED.len()).to_owned()
    }

    /// The error for ranks that disagree, from the descriptions of those ranks that are known.
    #[cold]
    pub fn mismatch(&self, sides: impl IntoIterator<Item = (usize, String)>) -> Error {
        let mut groups: Vec<(String, Vec<usize>)> = Vec::new();
        let mut threaded = Vec::new();
        for (rank, mut text) in sides {
            if let Some(call) = text.strip_suffix(THREADED) {
                text.truncate(call.len());
                threaded.push(rank);
            }
            match groups.iter_mut().find(|(known, _)| *known == text) {
                Some((_, ranks)) => ranks.push(rank),
                None => groups.push((text, vec![rank])),
            }
        }
        // Long calls are shown from just before the place where they first differ.
        let first = groups.first().map_or("", |(text, _)| text);
        let common = |text: &str| {
            first
                .bytes()
                .zip(text.bytes())
                .take_while(|(a, b)| a == b)
                .count()
        };
        let agreed = groups
            .iter()
            .map(|(text, _)| common(text))
            .min()
            .unwrap_or(0);
        let start = if agreed > SHOWN / 2 {
            agreed - SHOWN / 3
        } else {
            0
        };

        let labels: Vec<_> = groups
            .iter()
            .map(|(_, ranks)| name_ranks(ranks) + ":")
            .collect();
        let width = labels.iter().map(String::len).max().unwrap_or(0);
        let mut lines = String::new();
        for (label, (text, _)) in labels.iter().zip(&groups) {
            let _ = writeln!(
                lines,
                "  {label:width$} {}",
                excerpt(text, start, 2 * SHOWN)
            );
        }
        if !threaded.is_empty() {
            let _ = writeln!(
                lines,
                "On {}, another thread than the first has made collectives on this communicator. Calls pair in the order made, whatever their threads: give each thread its own dup(), or in torch.distributed its own new_group().",
                name_ranks(&threaded)
            );
        }
        self.disagreement(
            &lines,
            "Every rank must make the same call with the same dtype and shape.",
        )
    }

    #[cold]
    pub(crate) fn disagreement(&self, lines: &str, remedy: &str) -> Error {
        let message = format!(
            "ranks disagree on call {} of communicator \"{}\"\n{lines}{remedy}{UNCHANGED}",
            self.sequence, self.communicator
        );
        Error::new(ErrorKind::Mismatch, message)
    }
}

/// The [fingerprint](CallSignature::fingerprint) of a communicator's call with that number.
#[inline(always)]
pub(crate) fn fingerprint_in_turn(call: &Call, sequence: u64) -> u64 {
    mix(call.fingerprint(), sequence).max(1)
}

fn clip(text: &str, start: usize, len: usize) -> &str {
    let boundary = |at: usize| {
        (0..=at.min(text.len()))
            .rfind(|&at| text.is_char_boundary(at))
            .unwrap_or(0)
    };
    &text[boundary(start)..boundary(start + len)]
}

fn excerpt(text: &str, start: usize, len: usize) -> String {
    let dots = |cut| if cut { "..." } else { "" };
    format!(
        "{}{}{}",
        dots(start > 0),
        clip(text, start, len),
        dots(start + len < text.len())
    )
}

/// One step of a 64-bit hash. It is a bijection of `word`, so one differing word always shows.
#[inline]
pub(crate) fn mix(hash: u64, word: u64) -> u64 {
    let product = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (product ^ (product >> 29)).wrapping_add(0x632b_e59b_d9b4_e019)
}

/// Adds text to a hash.
pub fn mix_text(hash: u64, text: &str) -> u64 {
    text.bytes()
        .fold(mix(hash, text.len() as u64), |hash, byte| {
            mix(hash, byte.into())
        })
}

impl Call {
    /// A hash of the nesting, dtypes and shapes, less what may differ by rank.
    #[inline(always)]
    pub(crate) fn shape_hash(&self) -> u64 {
        let mut hash = if self.structure().is_empty() {
            0
        } else {
            mix_text(0, self.structure())
        };
        for tensor in self.subject() {
            hash = match &tensor.element {
                Element::Number(dtype) => mix(hash, *dtype as u64),
                opaque => mix_text(mix(hash, !opaque.size() as u64), opaque.name()),
            };
            let flat;
            let shape = if self.ignores_shapes {
                flat = [tensor.shape().iter().product()];
                &flat
            } else if self.kind.is_exchange() {
                tensor.row_shape()
            } else {
                tensor.shape()
            };
            hash = shape
                .iter()
                .fold(mix(hash, shape.len() as u64), |hash, &len| {
                    mix(hash, len as u64)
                });
        }
        hash
    }

    /// A hash of all that ranks must agree on.
    #[inline(always)]
    pub fn fingerprint(&self) -> u64 {
        // A rank may enter a scatter with no tensor, so its signatures are compared in the notes.
        let tensors = if matches!(self.kind, Kind::Scatter { .. }) {
            0
        } else {
            self.shape_hash()
        };
        let algorithm = self.algorithm.map_or(0, |algorithm| 1 + algorithm as u64);
        mix(
            mix(tensors, pack_kind(self.kind)),
            algorithm | self.device().family() << 8,
        )
    }

    /// The call as its user might have written it: `allreduce(float32[1024], op=sum)`.
    pub fn describe(&self) -> String {
        let mut tensors = self.subject().iter().map(Tensor::to_string);
        let data = match (self.kind, self.structure()) {
            (Kind::BroadcastObject { .. } | Kind::AllgatherObject, _) => None,
            (_, "") => tensors.next(),
            (_, structure) => Some(
                (structure.split(Extras::LEAF))
                    .flat_map(|text| [text.to_owned(), tensors.next().unwrap_or_default()])
                    .collect(),
            ),
        };
        let algorithm = self
            .algorithm
            .map(|algorithm| format!("algorithm={}", algorithm.name()));
        let peer = match self.kind {
            Kind::Send { to, tag } => Some(format!("dst={to}, tag={tag}")),
            Kind::Recv { from, tag } => Some(format!("src={from}, tag={tag}")),
            kind => kind.root().map(|root| format!("root={root}")),
        };
        let op = self.kind.op().map(|op| format!("op={}", op.name()));
        let device = self.device().kind().map(|kind| format!("device={kind}"));
        let arguments: Vec<_> = [data, peer, op, algorithm, device]
            .into_iter()
            .flatten()
            .collect();
        format!("{}({})", self.kind.name(), arguments.join(", "))
    }

    /// [`describe`](Self::describe), cut to the length of a line or two.
    pub fn describe_briefly(&self) -> String {
        excerpt(&self.describe(), 0, SHOWN)
    }

    /// A record of the call that costs no formatting: the kind, the number of tensors, and the
    /// first one's dtype and leading axes.
    #[inline(always)]
    pub(crate) fn summary(&self) -> Summary {
        let mut words = [0; 5];
        words[0] = self.kind.code() as u64 | (self.subject().len() as u64) << 24;
        if let Some(tensor) = self.subject().first() {
            let dtype = tensor.element.dtype().map_or(0xff, |dtype| dtype as u64);
            words[0] |= u64::from(tensor.device != Device::Host) << 63;
            words[0] |= dtype << 8 | (tensor.shape.len().min(0xff) as u64) << 16;
            words[1..]
                .iter_mut()
                .zip(&tensor.shape)
                .for_each(|(word, &len)| *word = len as u64);
        }
        Summary(words)
    }
}

#[inline]
fn pack_kind(kind: Kind) -> u64 {
    let op = kind.op().map_or(0, |op| op as u64);
    kind.code() as u64 | op << 8 | (kind.root().unwrap_or(0) as u64) << 16
}

/// See [`Call::summary`].
#[derive(Clone, Copy)]
pub(crate) struct Summary(pub [u64; 5]);

impl Summary {
    pub const REJECTED: Self = Self([0xff, 0, 0, 0, 0]);

    pub fn is_on_device(self) -> bool {
        self.0[0] >> 63 != 0
    }
}

impl std::fmt::Display for Summary {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [head, axes @ ..] = self.0;
        let byte = |index: usize| usize::from(head.to_le_bytes()[index]);
        let Some(name) = Kind::NAMES.get(byte(0)) else {
            return write!(out, "a call with invalid arguments");
        };
        write!(out, "{name}(")?;
        let tensors = head << 1 >> 25;
        if tensors > 0 {
            let dtype = DType::ALL
                .get(byte(1))
                .map_or("other dtype", |dtype| dtype.name());
            let mut shape: Vec<_> = axes.iter().take(byte(2)).map(u64::to_string).collect();
            shape.extend((byte(2) > axes.len()).then(|| "...".to_owned()));
            write!(out, "{dtype}[{}]", shape.join(", "))?;
        }
        if tensors > 1 {
            write!(out, " and {} more", tensors - 1)?;
        }
        write!(
            out,
            "{})",
            if self.is_on_device() {
                " on a device"
            } else {
                ""
            }
        )
    }
}
