//! Verifies cells in batches, on one blocking thread at a time.

mod early;
mod queue;

use std::{borrow::Cow, fmt, sync::Arc, time::Duration};

use early::EarlyCells;
use parking_lot::Mutex;
use queue::Queue;
use strew::{Bytes, Kind, NodeId, Validator, Validity, async_trait};
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, timeout, timeout_at},
};

use crate::{
    blocking::run_blocking,
    cell::{CELL, Cell, Commitment, NAME_BYTES},
    kzg,
    setup::{load_setup, wait_for_setup},
};

/// A cell that is still queued after this time is [`Validity::Unknown`]. Its sender has timed out.
const VERIFY_TIMEOUT: Duration = Duration::from_secs(10);

/// A cell, and the channel for its result.
type PendingCell = (Cell, oneshot::Sender<bool>);

type IsKnown = Box<dyn Fn(&Commitment) -> bool + Send + Sync>;

/// The [`Validator`] of [`CELL`]s. Cells that arrive together are verified together, whoever sends
/// them. If the queue is full, a cell is [`Validity::Unknown`].
pub struct CellValidator {
    is_known: Option<IsKnown>,
    early_cells: EarlyCells,
    proof_model: Option<Arc<dyn Validator>>,
    shared: Arc<Shared>,
}

impl fmt::Debug for CellValidator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CellValidator")
            .field("is_restricted", &self.is_known.is_some())
            .finish_non_exhaustive()
    }
}

struct Shared {
    /// The queue, and whether a task is processing it.
    queue: Mutex<(Queue<PendingCell>, bool)>,
    wake: Notify,
}

impl Default for CellValidator {
    fn default() -> Self {
        let shared = Shared { queue: Mutex::new((Queue::new(), false)), wake: Notify::new() };
        Self {
            is_known: None,
            early_cells: EarlyCells::default(),
            proof_model: None,
            shared: Arc::new(shared),
        }
    }
}

impl CellValidator {
    /// Creates a validator that accepts only cells whose commitment satisfies `is_known`, such as
    /// those that the host has seen in a block. Other cells cost no verification. They wait up to 4 s
    /// for their block.
    pub fn restricted(is_known: impl Fn(&Commitment) -> bool + Send + Sync + 'static) -> Self {
        Self { is_known: Some(Box::new(is_known)), ..Self::default() }
    }

    /// Verifies the waiting cells whose commitments have become known. Without this call that takes
    /// up to 100 ms.
    pub fn announce_block(&self) {
        self.early_cells.block_announced.notify_waiters();
    }

    /// Has `model` decide on well-formed cells of known commitments in place of KZG, for simulations.
    #[must_use]
    pub fn with_proof_model(self, model: Arc<dyn Validator>) -> Self {
        Self { proof_model: Some(model), ..self }
    }
}

#[async_trait]
impl Validator for CellValidator {
    fn kind(&self) -> Kind {
        CELL
    }

    fn name<'a>(&self, value: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        Cell::is_value(value).then(|| value[..NAME_BYTES].into())
    }

    async fn verify(&self, values: &[Bytes]) -> Vec<Validity> {
        self.verify_from(values, &vec![NodeId([0; 32]); values.len()]).await
    }

    async fn verify_from(&self, values: &[Bytes], senders: &[NodeId]) -> Vec<Validity> {
        let cells = Vec::from_iter(values.iter().cloned().map(Cell::from_value));
        let is_known =
            |cell: &Cell| self.is_known.as_ref().is_none_or(|known| known(&cell.commitment()));
        let are_known = || cells.iter().flatten().all(is_known);
        if !are_known() {
            self.early_cells.wait_for_block(senders, are_known).await;
        }
        if let Some(model) = self.proof_model.as_ref().filter(|_| !cells.contains(&None)) {
            return if are_known() {
                model.verify(values).await
            } else {
                vec![Validity::Unknown; values.len()]
            };
        }
        let (mut result_channels, mut has_queued) = (Vec::new(), false);
        for (cell, from) in cells.into_iter().zip(senders) {
            let (result_channel, receiver) = oneshot::channel();
            result_channels.push(receiver);
            match cell {
                Some(cell) if is_known(&cell) => {
                    self.shared.queue.lock().0.push(*from, (cell, result_channel));
                    has_queued = true;
                }
                Some(_) => {}
                None => _ = result_channel.send(false),
            }
        }
        match std::mem::replace(&mut self.shared.queue.lock().1, true) {
            true => self.shared.wake.notify_one(),
            false => _ = tokio::spawn(process_queue(self.shared.clone())),
        }
        if has_queued {
            wait_for_setup().await;
        }
        let receive_validity = |result_channel| async {
            match timeout(VERIFY_TIMEOUT, result_channel).await {
                Ok(Ok(true)) => Validity::Valid,
                Ok(Ok(false)) => Validity::Invalid,
                _ => Validity::Unknown,
            }
        };
        futures::future::join_all(result_channels.into_iter().map(receive_validity)).await
    }
}

/// Runs until the queue is empty.
async fn process_queue(shared: Arc<Shared>) {
    loop {
        let next = {
            let (queue, is_processing) = &mut *shared.queue.lock();
            let next = queue.pop_batch(Instant::now());
            *is_processing = !matches!(next, Err(None));
            next
        };
        let batch = match next {
            Ok(batch) => batch,
            Err(None) => return,
            Err(Some(cooldown_end)) => {
                _ = timeout_at(cooldown_end, shared.wake.notified()).await;
                continue;
            }
        };
        let pending =
            batch.into_iter().filter(|(_, (_, result_channel))| !result_channel.is_closed());
        let (senders, (cells, result_channels)): (Vec<_>, (Vec<_>, Vec<_>)) = pending.unzip();
        let (results, wasted_time) = run_blocking(move || verify_batch(&cells)).await;
        let by_sender: Vec<_> = senders.into_iter().zip(results.iter().copied()).collect();
        shared.queue.lock().0.record_results(&by_sender, wasted_time, Instant::now());
        result_channels
            .into_iter()
            .zip(results)
            .for_each(|(result_channel, is_valid)| _ = result_channel.send(is_valid));
    }
}

/// Returns whether each cell is valid, and the elapsed time if any is not.
fn verify_batch(cells: &[Cell]) -> (Vec<bool>, Duration) {
    if cells.is_empty() {
        return Default::default();
    }
    // The time to load the setup must not be charged to the senders.
    load_setup();
    let start = std::time::Instant::now();
    let results = kzg::verify_each(cells);
    let wasted_time = if results.contains(&false) { start.elapsed() } else { Duration::ZERO };
    (results, wasted_time)
}
