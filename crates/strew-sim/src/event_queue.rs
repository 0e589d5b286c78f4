//! A priority queue by time. Events of equal time keep their order.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    time::{Duration, Instant},
};

use slab::Slab;

/// The heap has only small integers, since sifting whole events would take most of a simulation's time.
pub(crate) struct EventQueue<T> {
    /// The nanoseconds since `epoch`, a sequence number and the index in `events`.
    heap: BinaryHeap<Reverse<(i64, u64, usize)>>,
    events: Slab<T>,
    epoch: Option<Instant>,
    next_sequence: u64,
}

impl<T> Default for EventQueue<T> {
    fn default() -> Self {
        Self { heap: BinaryHeap::new(), events: Slab::new(), epoch: None, next_sequence: 0 }
    }
}

impl<T> EventQueue<T> {
    pub(crate) fn push(&mut self, time: Instant, event: T) {
        let epoch = *self.epoch.get_or_insert(time);
        // One of the two differences is zero.
        let offset = (time - epoch).as_nanos() as i64 - (epoch - time).as_nanos() as i64;
        self.next_sequence += 1;
        let index = self.events.insert(event);
        self.heap.push(Reverse((offset, self.next_sequence, index)));
    }

    pub(crate) fn peek_time(&self) -> Option<Instant> {
        let Reverse((offset, ..)) = self.heap.peek()?;
        let duration = Duration::from_nanos(offset.unsigned_abs());
        Some(if *offset < 0 { self.epoch? - duration } else { self.epoch? + duration })
    }

    pub(crate) fn pop(&mut self) -> Option<(Instant, T)> {
        let (time, Reverse((.., index))) = (self.peek_time()?, self.heap.pop()?);
        Some((time, self.events.remove(index)))
    }
}
