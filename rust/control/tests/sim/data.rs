//! A data backend that, like a vendor's library, compares nothing and waits for ever.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use alcoll_control::{Bodies, Collectives, Connector, Exchange, Transfer};
use alcoll_core::{Buffer, Op, Result, Work, lock, poll};

/// What each rank has given to a collective, for each other rank or once for all.
type Contributions = BTreeMap<usize, Vec<Vec<u8>>>;

#[derive(Default)]
pub struct Fabric {
    /// By communicator and by number.
    collectives: Mutex<HashMap<(usize, usize), Contributions>>,
    /// By communicator, sender, receiver and number: a body that is offered, or has been taken.
    bodies: Mutex<HashMap<[usize; 4], Option<Vec<u8>>>>,
    pub made: AtomicUsize,
    pub freed: AtomicUsize,
    tokens: AtomicUsize,
    pub inline_limit: AtomicUsize,
    pub lacks_messages: AtomicBool,
}

#[derive(Default)]
pub struct Data {
    fabric: Arc<Fabric>,
    id: usize,
    rank: usize,
    size: usize,
    calls: AtomicUsize,
    /// By sender and receiver.
    bodies: Mutex<HashMap<[usize; 2], usize>>,
}

fn bytes(buffer: &Buffer) -> Vec<u8> {
    let mut bytes = vec![0; buffer.len()];
    // SAFETY: the vector has the buffer's length.
    unsafe { buffer.read(0..buffer.len(), bytes.as_mut_ptr()) };
    bytes
}

fn fill(buffer: &Buffer, bytes: &[u8]) {
    assert!(buffer.is_empty() || buffer.len() == bytes.len());
    // SAFETY: just checked.
    unsafe { buffer.write(0..buffer.len(), bytes.as_ptr()) };
}

impl Fabric {
    /// How many collectives have begun here, with the making of each communicator.
    pub fn collectives(&self) -> usize {
        lock(&self.collectives).len()
    }
}

impl Data {
    pub fn connector(fabric: &Arc<Fabric>) -> Arc<dyn Connector> {
        Arc::new(Self {
            fabric: fabric.clone(),
            ..Self::default()
        })
    }

    /// Gives `finish` what each rank has for this one.
    fn meet<'a>(&'a self, ours: Vec<Vec<u8>>, finish: impl Fn(Vec<&[u8]>) + Send + 'a) -> Work<'a> {
        let key = (self.id, self.calls.fetch_add(1, SeqCst));
        lock(&self.fabric.collectives)
            .entry(key)
            .or_default()
            .insert(self.rank, ours);
        Box::pin(poll::until(move |_| {
            let all = &lock(&self.fabric.collectives)[&key];
            let parts = all
                .values()
                .map(|parts| &parts[self.rank % parts.len()][..]);
            (all.len() == self.size)
                .then(|| finish(parts.collect()))
                .map(Ok)
        }))
    }

    fn sum<'a>(&'a self, inputs: &[Buffer], output: &'a Buffer, op: Op) -> Work<'a> {
        assert_eq!(op, Op::Sum);
        self.meet(inputs.iter().map(bytes).collect(), move |parts| {
            let value = |part: &&[u8], index: usize| i32::from_ne_bytes(part.as_chunks().0[index]);
            let total = |index| parts.iter().map(|part| value(part, index)).sum::<i32>();
            let totals = (0..output.len() / 4).flat_map(|index| total(index).to_ne_bytes());
            fill(output, &totals.collect::<Vec<_>>());
        })
    }

    fn next_body(&self, from: usize, to: usize) -> [usize; 4] {
        let mut counts = lock(&self.bodies);
        let count = counts.entry([from, to]).or_default();
        *count += 1;
        [self.id, from, to, *count]
    }
}

impl Connector for Data {
    fn introduce(&self, rank: usize) -> Result<Vec<u8>> {
        let token = (rank == 0).then(|| self.fabric.tokens.fetch_add(1, SeqCst).to_ne_bytes());
        Ok(token.into_iter().flatten().collect())
    }

    fn connect<'a>(
        &'a self,
        members: &'a [usize],
        rank: usize,
        notes: &'a [&'a [u8]],
    ) -> Work<'a, Arc<dyn Collectives>> {
        let (id, size) = (
            usize::from_ne_bytes(notes[0].try_into().unwrap()),
            members.len(),
        );
        let made = Self {
            fabric: self.fabric.clone(),
            id,
            rank,
            size,
            ..Self::default()
        };
        Box::pin(async move {
            made.meet(vec![Vec::new()], |_| ()).await?;
            self.fabric.made.fetch_add(1, SeqCst);
            Ok(Arc::new(made) as _)
        })
    }
}

impl Bodies for Data {
    unsafe fn begin_send(&self, to: usize, data: *mut u8, len: usize) -> Result<Box<dyn Transfer>> {
        let key = self.next_body(self.rank, to);
        // SAFETY: passed on from the caller.
        let body = unsafe { std::slice::from_raw_parts(data, len) }.to_vec();
        lock(&self.fabric.bodies).insert(key, Some(body));
        Ok(Box::new(Body(self.fabric.clone(), key, None)))
    }

    unsafe fn begin_receive(
        &self,
        from: usize,
        data: *mut u8,
        len: usize,
    ) -> Result<Box<dyn Transfer>> {
        // SAFETY: passed on from the caller.
        let into = unsafe { Buffer::single(data, len, alcoll_core::DType::UInt8) };
        Ok(Box::new(Body(
            self.fabric.clone(),
            self.next_body(from, self.rank),
            Some(into),
        )))
    }
}

impl Collectives for Data {
    fn name(&self) -> &'static str {
        "memory"
    }

    fn yielding(&self) -> Duration {
        Duration::ZERO
    }

    fn inline_limit(&self) -> usize {
        self.fabric.inline_limit.load(SeqCst)
    }

    fn reduce<'a>(
        &'a self,
        input: &'a Buffer,
        output: &'a Buffer,
        op: Op,
        _: Option<usize>,
    ) -> Work<'a> {
        self.sum(std::slice::from_ref(input), output, op)
    }

    fn reduce_scatter<'a>(&'a self, inputs: &'a [Buffer], output: &'a Buffer, op: Op) -> Work<'a> {
        self.sum(inputs, output, op)
    }

    fn broadcast<'a>(&'a self, buffer: &'a Buffer, root: usize) -> Work<'a> {
        self.meet(vec![bytes(buffer)], move |parts| fill(buffer, parts[root]))
    }

    fn exchange<'a>(&'a self, Exchange { sends, places, .. }: Exchange<'a>) -> Work<'a> {
        let ours = (0..self.size).map(|rank| sends.to(rank).map(bytes).unwrap_or_default());
        self.meet(ours.collect(), move |parts| {
            places
                .iter()
                .zip(parts)
                .for_each(|(place, part)| fill(place, part))
        })
    }

    fn bodies(&self) -> Option<&dyn Bodies> {
        (!self.fabric.lacks_messages.load(SeqCst)).then_some(self)
    }

    fn free(&self) {
        self.fabric.freed.fetch_add(1, SeqCst);
    }
}

/// A send ends only once its receive has been tested.
struct Body(Arc<Fabric>, [usize; 4], Option<Buffer>);

impl Transfer for Body {
    fn test(&mut self) -> Result<bool> {
        let mut bodies = lock(&self.0.bodies);
        let Some(body) = bodies.get_mut(&self.1) else {
            return Ok(false);
        };
        if let Some(into) = &self.2 {
            body.take().inspect(|body| fill(into, body));
        }
        Ok(body.is_none())
    }
}
