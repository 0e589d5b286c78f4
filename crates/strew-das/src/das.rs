//! Publishing, reading, repairing and pinning blobs.

use std::time::Duration;

use strew::{
    Coverage, FileError, KeysMode, Node, PinError, PinOptions, PutError, PutOptions, PutReport,
};
use tokio::time::Instant;

use crate::{
    blob::Blob,
    cell::{CELL, CELLS, Cell, Commitment, RECOVERY_THRESHOLD},
    kzg::prove_blobs,
    search::{RecoverError, Search},
    setup::wait_for_setup,
};

/// Blobs on a node that has a [`CellValidator`](crate::CellValidator). Cheap to clone.
///
/// The `kind` of any options is ignored. A timeout starts once the trusted setup is loaded.
#[derive(Clone, Debug)]
pub struct Das(Node);

impl Das {
    /// Wraps a node.
    pub fn new(node: Node) -> Self {
        Self(node)
    }

    pub(crate) fn get_node(&self) -> &Node {
        &self.0
    }

    /// Commits to blobs, extends and proves them on all cores, and stores their cells.
    pub async fn publish(
        &self,
        blobs: Vec<Blob>,
        options: &PutOptions,
    ) -> Result<Vec<Commitment>, PutError> {
        let cells = prove_blobs(blobs).await;
        let commitments = cells.iter().map(|cells| cells[0].commitment()).collect();
        self.publish_cells(cells.concat(), options).await.map(|_| commitments)
    }

    /// Stores cells that the caller has proofs for. Their receivers verify them.
    pub async fn publish_cells(
        &self,
        cells: Vec<Cell>,
        options: &PutOptions,
    ) -> Result<PutReport, PutError> {
        // This node may be one of the receivers.
        wait_for_setup().await;
        self.0.put(cells, &PutOptions { kind: CELL, ..options.clone() }).await
    }

    /// Reads a blob: from its first 64 cells, or else by recovery from any.
    pub async fn get(
        &self,
        commitment: Commitment,
        timeout: Option<Duration>,
    ) -> Result<Blob, RecoverError> {
        let mut search = self.start_search(commitment).await;
        let start = Instant::now();
        search
            .fetch_cells(
                0..RECOVERY_THRESHOLD as u8,
                Duration::ZERO,
                timeout.map(|timeout| timeout / 2),
            )
            .await?;
        if let Some(blob) = search.assemble_blob() {
            return Ok(blob);
        }
        search.fetch_cells(0..CELLS, Duration::ZERO, compute_remaining(timeout, start)).await?;
        Ok(Blob::from_cells(&search.recover_cells().await?))
    }

    /// Reads a blob, and stores the cells that their closest nodes lack. Also returns the number of
    /// recovered cells. Reading may take half of `options.timeout`.
    pub async fn repair(
        &self,
        commitment: Commitment,
        options: &PutOptions,
    ) -> Result<(Blob, usize), RecoverError> {
        self.repair_cells(commitment, &Vec::from_iter(0..CELLS), options).await
    }

    /// Recovers a blob and puts the cells with these `indices`. Also returns how many were missing.
    async fn repair_cells(
        &self,
        commitment: Commitment,
        indices: &[u8],
        options: &PutOptions,
    ) -> Result<(Blob, usize), RecoverError> {
        let mut search = self.start_search(commitment).await;
        let start = Instant::now();
        search
            .fetch_cells(0..CELLS, Duration::ZERO, options.timeout.map(|timeout| timeout / 2))
            .await?;
        let missing_count = indices.iter().filter(|index| !search.has_cell(**index)).count();
        let mut cells = search.recover_cells().await?;
        let blob = Blob::from_cells(&cells);
        cells.retain(|cell| indices.contains(&cell.get_index()));
        // A cell that was found may have come from a provider, so all are offered by key.
        let timeout = compute_remaining(options.timeout, start);
        let options = PutOptions { keys: KeysMode::Always, timeout, ..options.clone() };
        self.publish_cells(cells, &options).await?;
        Ok((blob, missing_count))
    }

    /// Pins the `cells` of a blob, or all for `None`, under one provider record whose coverage
    /// lists them. The pin has the key [`Commitment::compute_key`]. An empty `cells` removes the pin. Cells
    /// that are missing from the network are recovered and put first.
    pub async fn pin(
        &self,
        commitment: Commitment,
        cells: Option<&[u8]>,
        options: &PinOptions,
    ) -> Result<(), PinError> {
        let indices: Vec<_> =
            (0..CELLS).filter(|index| cells.is_none_or(|cells| cells.contains(index))).collect();
        let coverage = match Coverage::of(indices.iter().copied()) {
            None => return Ok(self.0.unpin([commitment.compute_key()]).await.map(drop)?),
            Some(_) if indices.len() == usize::from(CELLS) => Coverage::whole(),
            Some(coverage) => coverage,
        };
        let keys: Vec<_> =
            indices.iter().map(|index| commitment.compute_cell_key(*index)).collect();
        wait_for_setup().await;
        let start = Instant::now();
        let build_options = || {
            let timeout = compute_remaining(options.put.timeout, start);
            PinOptions {
                put: PutOptions { kind: CELL, timeout, ..options.put.clone() },
                ..*options
            }
        };
        let pin_cells = || {
            let (coverage, options, keys) = (coverage.clone(), build_options(), &keys);
            async move { self.0.pin_item(commitment.compute_key(), coverage, keys, &options).await }
        };
        let missing_key = match pin_cells().await {
            Err(PinError::Fetch(FileError::NotThere(key) | FileError::CouldNotAsk(key, _))) => key,
            result => return result,
        };
        let error = match self.repair_cells(commitment, &indices, &build_options().put).await {
            Ok(_) => return pin_cells().await,
            // One replica of each cell is enough to pin, and the pin reports any shortfall itself.
            Err(RecoverError::Put(error)) => match pin_cells().await {
                Err(PinError::Fetch(FileError::NotThere(_))) => error.into(),
                result => return result,
            },
            Err(RecoverError::Get(error)) => error.into(),
            Err(RecoverError::Unavailable { .. }) => FileError::NotThere(missing_key),
            Err(RecoverError::Inconclusive { .. }) => {
                FileError::CouldNotAsk(missing_key, Default::default())
            }
        };
        Err(PinError::Fetch(error))
    }

    /// Waits for the trusted setup, so the caller starts its timeout after this returns.
    pub(crate) async fn start_search(&self, commitment: Commitment) -> Search<'_> {
        wait_for_setup().await;
        Search::new(&self.0, commitment)
    }
}

fn compute_remaining(timeout: Option<Duration>, start: Instant) -> Option<Duration> {
    timeout.map(|timeout| timeout.saturating_sub(start.elapsed()))
}
