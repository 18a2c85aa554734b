//! Small calls among ranks that keep pace.

use alcoll_core::{Buffer, Envelope, EvenExchange, Op, Shortcut};

use super::Shm;
use crate::cores::Fit;

impl Shortcut for Shm {
    fn yields(&self) -> bool {
        self.group.fit == Fit::Crowded
    }

    fn barrier(&self, fingerprint: u64) -> bool {
        let stage = || self.group.stage_bytes(&[]);
        self.group.agrees_at_once(fingerprint, stage)
    }

    fn reduce(&self, fingerprint: u64, input: &Buffer, output: &Buffer, op: Op) -> bool {
        self.reduce_whole_at_once(fingerprint, input, output, op)
    }

    fn reduce_scatter(&self, fingerprint: u64, inputs: &[Buffer], output: &Buffer, op: Op) -> bool {
        self.reduce_lanes_at_once(fingerprint, inputs, output, op)
    }

    fn broadcast(&self, fingerprint: u64, input: &Buffer, output: &Buffer, root: usize) -> bool {
        self.spread_at_once(fingerprint, input, output, root)
    }

    fn exchange(&self, fingerprint: u64, even: &EvenExchange<'_>) -> bool {
        self.swap_at_once(fingerprint, even)
    }

    fn send(&self, to: usize, envelope: &Envelope, data: &Buffer) -> bool {
        self.send_at_once(to, envelope, data)
    }

    fn receive(&self, from: usize, expected: &Envelope, into: &Buffer) -> bool {
        self.receive_at_once(from, expected, into)
    }
}
