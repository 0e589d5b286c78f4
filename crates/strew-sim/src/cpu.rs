//! The one core of a simulated host: what work costs, and in which order it runs. No I/O.
//!
//! The costs were measured on one core of an AMD EPYC virtual machine.

use std::{collections::VecDeque, time::Duration};

/// Sending or receiving one datagram. Two cores exchange 60,000 requests a second, of four such
/// steps each.
pub(crate) const PACKET_COST: Duration = Duration::from_micros(8);

/// Checking the signature of an ENR.
pub(crate) const ENR_COST: Duration = Duration::from_micros(96);

/// The key agreement and the signature of one side. With its packets and the responder's ENR
/// check, a handshake costs 0.5 ms over both sides.
pub(crate) const HANDSHAKE_COST: Duration = Duration::from_micros(170);

/// Cells in one batch, and the microseconds that verifying their KZG proofs takes.
const KZG_COSTS: [(usize, u64); 5] = [(0, 0), (1, 2400), (8, 3700), (75, 10_800), (128, 15_400)];

/// discv5 responds with an empty body while this many events wait for its host.
const EVENT_QUEUE_CAPACITY: usize = 100;

/// tokio lets discv5's task handle this many datagrams before it yields to the host's.
const TASK_BUDGET: usize = 128;

/// The resources of every simulated host. The default has no limit of any kind.
#[derive(Clone, Copy, Debug)]
pub struct HostModel {
    /// Multiplies every CPU cost. With 0, work takes no time and no queue builds up.
    pub cpu_scale: f64,
    /// The sessions in discv5's cache. The least recently used is evicted.
    pub session_capacity: usize,
    /// The socket's receive buffer, as Linux accounts for it.
    pub receive_buffer_size: usize,
}

impl Default for HostModel {
    fn default() -> Self {
        Self { cpu_scale: 0.0, session_capacity: usize::MAX, receive_buffer_size: usize::MAX }
    }
}

/// The CPU time of SHA-256 over this many bytes.
pub fn compute_hash_cost(byte_count: usize) -> Duration {
    Duration::from_nanos(byte_count as u64 * 2 / 3)
}

/// The CPU time of verifying the KZG proofs of this many cells, in batches of up to 128.
pub fn compute_kzg_cost(cell_count: usize) -> Duration {
    let [.., (batch_size, batch_micros)] = KZG_COSTS;
    let remainder = cell_count % batch_size;
    let upper = KZG_COSTS.partition_point(|(count, _)| *count <= remainder);
    let ((low_count, low), (high_count, high)) = (KZG_COSTS[upper - 1], KZG_COSTS[upper]);
    let interpolated =
        low + (high - low) * (remainder - low_count) as u64 / (high_count - low_count) as u64;
    Duration::from_micros((cell_count / batch_size) as u64 * batch_micros + interpolated)
}

/// Where a job waits for the core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum JobQueue {
    /// Datagrams in the socket's receive buffer.
    Socket,
    /// Datagrams to encrypt and send.
    Outgoing,
    /// Validation and other work of the host.
    Work,
    /// Requests in discv5's event queue.
    Events,
}

/// The first three queues take turns. The event queue is drained when the socket is empty, or
/// after [`TASK_BUDGET`] datagrams.
pub(crate) struct Core<T> {
    /// Each job with its cost, and with the bytes that it takes of the receive buffer.
    queues: [VecDeque<(T, Duration, usize)>; 4],
    buffered_bytes: usize,
    turn: usize,
    datagrams_since_drain: usize,
}

impl<T> Default for Core<T> {
    fn default() -> Self {
        Self { queues: Default::default(), buffered_bytes: 0, turn: 0, datagrams_since_drain: 0 }
    }
}

impl<T> Core<T> {
    pub(crate) fn push(&mut self, queue: JobQueue, job: T, cost: Duration, buffer_charge: usize) {
        self.buffered_bytes += buffer_charge;
        self.queues[queue as usize].push_back((job, cost, buffer_charge));
    }

    pub(crate) fn get_buffered_bytes(&self) -> usize {
        self.buffered_bytes
    }

    pub(crate) fn is_event_queue_full(&self) -> bool {
        self.queues[JobQueue::Events as usize].len() >= EVENT_QUEUE_CAPACITY
    }

    /// The next job to run, and its cost.
    pub(crate) fn pop(&mut self) -> Option<(T, Duration)> {
        let [socket, .., events] = &self.queues;
        if events.is_empty() {
            self.datagrams_since_drain = 0;
        }
        let index = if !events.is_empty()
            && (socket.is_empty() || self.datagrams_since_drain >= TASK_BUDGET)
        {
            JobQueue::Events as usize
        } else {
            let mut turns = (1..=3).map(|step| (self.turn + step) % 3);
            self.turn = turns.find(|index| !self.queues[*index].is_empty())?;
            self.turn
        };
        self.datagrams_since_drain += usize::from(index == JobQueue::Socket as usize);
        let (job, cost, buffer_charge) = self.queues[index].pop_front()?;
        self.buffered_bytes -= buffer_charge;
        Some((job, cost))
    }
}

/// What Linux charges a receive buffer for a datagram: its allocation, and the bookkeeping.
pub(crate) fn compute_buffer_charge(payload_size: usize) -> usize {
    match payload_size {
        ..=196 => 832,
        197..=644 => 1280,
        _ => 2304,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kzg_cost_interpolates_between_measured_batches() {
        let micros = [0, 1, 8, 41, 128, 264].map(|count| compute_kzg_cost(count).as_micros());
        assert_eq!(micros, [0, 2400, 3700, 7197, 15_400, 34_500]);
    }
}
