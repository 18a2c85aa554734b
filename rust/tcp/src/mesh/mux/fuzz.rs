//! Two ends of a connection that takes and gives any number of bytes at a time, and garbled input.

use alcoll_core::DType;
use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

/// One direction. It holds so little that most writes are cut short.
#[derive(Default)]
struct Pipe {
    bytes: VecDeque<u8>,
    /// The most that the next call moves.
    grain: usize,
}

fn moved(len: usize) -> io::Result<usize> {
    (len > 0).then_some(len).ok_or(ErrorKind::WouldBlock.into())
}

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let before = self.bytes.len();
        let all = slices.iter().flat_map(|slice| slice.iter());
        self.bytes.extend(all.take(self.grain.min(20_000 - before)));
        moved(self.bytes.len() - before)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for Pipe {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(bytes)])
    }

    fn read_vectored(&mut self, slices: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let all = slices.iter_mut().flat_map(|slice| slice.iter_mut());
        let filled =
            (all.take(self.grain)).map_while(|byte| self.bytes.pop_front().map(|it| *byte = it));
        moved(filled.count())
    }
}

const STREAMS: [Stream; 3] = [
    Stream {
        id: 1,
        lead: 1 << 20,
    },
    Stream { id: 2, lead: 3000 },
    Stream { id: 3, lead: 100 },
];

#[derive(Clone, Debug)]
enum Step {
    Control(usize),
    Post(usize, bool, Vec<usize>),
    Move(usize, usize),
    /// Only of the last stream.
    Abandon(bool),
}

fn step() -> impl Strategy<Value = Step> {
    let len = || prop_oneof![1..20_usize, 1..6000_usize];
    prop_oneof![
        5 => len().prop_map(Step::Control),
        15 => (0..3_usize, any::<bool>(), vec(len(), 1..4)).prop_map(|(a, b, c)| Step::Post(a, b, c)),
        60 => (0..4_usize, len()).prop_map(|(a, b)| Step::Move(a, b)),
        1 => any::<bool>().prop_map(Step::Abandon),
    ]
}

/// Data goes from the first end to the second, and credit comes back.
#[derive(Default)]
struct Connection {
    ends: [Mux; 2],
    pipes: [Pipe; 2],
    /// By end and by stream, the memory that was posted.
    memory: [[Vec<Vec<u8>>; 3]; 2],
    control: Vec<u8>,
    counter: u32,
}

impl Connection {
    fn fresh(&mut self, len: usize) -> Vec<u8> {
        let next = |_| {
            self.counter = self
                .counter
                .wrapping_mul(1_664_525)
                .wrapping_add(1_013_904_223);
            (self.counter >> 24) as u8
        };
        (0..len).map(next).collect()
    }

    fn take(&mut self, step: Step) -> io::Result<()> {
        let direction = |end: bool| [Direction::Send, Direction::Receive][usize::from(end)];
        match step {
            Step::Control(len) => {
                let bytes = self.fresh(len);
                self.ends[0].push(&bytes);
                self.control.extend(bytes);
            }
            Step::Post(stream, end, lengths) => {
                let mut data = Buffer::default();
                for len in lengths {
                    let mut piece = self.fresh(len);
                    // SAFETY: the vector is kept, and not looked at while the connection is in use.
                    unsafe { data.push(piece.as_mut_ptr(), len, DType::UInt8) };
                    self.memory[usize::from(end)][stream].push(piece);
                }
                // SAFETY: as above.
                unsafe { self.ends[usize::from(end)].post(STREAMS[stream], direction(end), &data) };
            }
            Step::Move(which, grain) => {
                let (end, pipe) = (&mut self.ends[which % 2], &mut self.pipes[which / 2]);
                pipe.grain = grain;
                match which {
                    0 | 3 => end.write(pipe)?,
                    _ => end.read(pipe)?,
                };
            }
            Step::Abandon(end) => {
                let mux = &mut self.ends[usize::from(end)];
                mux.abandon(STREAMS[2].id, direction(end));
                assert!(
                    (mux.streams.get_mut(&3))
                        .is_none_or(|it| it.queue(direction(end)).pieces.is_empty())
                );
            }
        }
        for (id, state) in &self.ends[1].streams {
            assert!(state.early.len() <= STREAMS[*id as usize - 1].lead);
        }
        Ok(())
    }
}

proptest! {
    #[test]
    fn each_stream_arrives_whole_whatever_the_others_do(steps in vec(step(), 0..150)) {
        let mut connection = Connection::default();
        for step in steps {
            connection.take(step)?;
        }
        let is_busy = |it: &Connection| {
            it.ends.iter().any(|end| end.has_output() || end.has_staged())
                || it.pipes.iter().any(|pipe| !pipe.bytes.is_empty())
        };
        while is_busy(&connection) {
            (0..4).try_for_each(|which| connection.take(Step::Move(which, usize::MAX)))?;
        }
        let Connection { ends: [mut sender, mut receiver], memory, control, .. } = connection;
        prop_assert_eq!(&receiver.inbox, &control);
        prop_assert_eq!(sender.backlog(0), control.len());
        prop_assert_eq!(sender.backlog(sender.written()), 0);
        for (index, stream) in STREAMS.iter().enumerate() {
            let (sent, received) = (memory[0][index].concat(), memory[1][index].concat());
            let done = receiver.done(stream.id, Direction::Receive) as usize;
            prop_assert!(index == 2 || done == sent.len().min(received.len()));
            prop_assert_eq!(&sent[..done], &received[..done]);
        }
    }

    #[test]
    fn garbled_heads_end_in_an_error_or_stay_within_the_limits(
        heads in vec((0..3_u64, prop_oneof![any::<u64>(), 0..64_u64, (0..64_u64).prop_map(|it| it | CREDIT)]), 1..40),
        grain in 1..100_usize,
    ) {
        let bytes = heads.iter().flat_map(|&(id, word)| [id, word]).flat_map(u64::to_le_bytes);
        let (mut mux, mut pipe) = (Mux::default(), Pipe { bytes: bytes.collect(), grain });
        let mut result = Ok(true);
        while result.is_ok() && (mux.has_staged() || !pipe.bytes.is_empty()) {
            result = mux.read(&mut pipe);
        }
        let (id, word) = heads[0];
        prop_assert!(result.is_err() || word <= SEGMENT as u64 || (id != CONTROL && word & CREDIT != 0));
        prop_assert!(mux.arriving.left <= SEGMENT && mux.inbox.len() <= heads.len() * HEAD);
    }
}

#[test]
fn a_sender_that_ignores_its_credit_is_refused() {
    let segment = [
        &1u64.to_le_bytes()[..],
        &SEGMENT.to_le_bytes(),
        &vec![0; SEGMENT],
    ]
    .concat();
    let wire = segment.repeat(LEAD / SEGMENT + 2);
    let (mut mux, mut rest) = (Mux::default(), &wire[..]);
    let error = std::iter::repeat_with(|| mux.read(&mut rest)).find_map(Result::err);
    assert_eq!(error.unwrap().kind(), ErrorKind::InvalidData);
    assert_eq!(mux.streams[&1].early.len(), LEAD);
}
