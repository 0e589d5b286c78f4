//! Fetches the cells of one blob, and recovers the missing ones.

use std::time::Duration;

use strew::{GetError, GetOptions, Node, PutError, Retrieval};

use crate::{
    blob::Blob,
    blocking::run_blocking,
    cell::{CELL, CELL_VALUE_BYTES, CELLS, Cell, Commitment, RECOVERY_THRESHOLD},
    kzg,
};

/// Why a blob could not be read or repaired.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RecoverError {
    /// Over half of the cells are not in the network.
    #[error(
        "the network has {found} cells of the blob, and recovery requires {RECOVERY_THRESHOLD}"
    )]
    Unavailable {
        /// The number of cells that were found.
        found: usize,
    },
    /// Too few cells were found, and the nodes of others have not responded.
    #[error("found {found} cells of the blob, and could not ask for enough of the others")]
    Inconclusive {
        /// The number of cells that were found.
        found: usize,
    },
    /// The get could not start.
    #[error(transparent)]
    Get(#[from] GetError),
    /// Not all of the missing cells could be stored again.
    #[error(transparent)]
    Put(#[from] PutError),
}

/// The result so far for each cell of one blob.
pub(crate) struct Search<'a> {
    node: &'a Node,
    commitment: Commitment,
    cells: Vec<Retrieval>,
}

impl<'a> Search<'a> {
    pub(crate) fn new(node: &'a Node, commitment: Commitment) -> Self {
        Self { node, commitment, cells: vec![Retrieval::CouldNotAsk; CELLS.into()] }
    }

    /// Requests the cells with these `indices` that have not been found yet. The node verifies
    /// each against the commitment, including those in its own store.
    pub(crate) async fn fetch_cells(
        &mut self,
        indices: impl IntoIterator<Item = u8>,
        wait: Duration,
        timeout: Option<Duration>,
    ) -> Result<(), GetError> {
        let missing = indices.into_iter().filter(|index| !self.has_cell(*index));
        let (keys, indices): (Vec<_>, Vec<_>) =
            missing.map(|i| (self.commitment.compute_cell_key(i), i)).unzip();
        let options = GetOptions {
            kind: CELL,
            size: Some(CELL_VALUE_BYTES),
            part_of: Some(self.commitment.compute_key()),
            blocks: keys.iter().copied().zip(indices.iter().copied()).collect(),
            wait,
            timeout,
            ..GetOptions::default()
        };
        for (index, retrieval) in indices.into_iter().zip(self.node.get(keys, &options).await?) {
            self.record_retrieval(index, retrieval);
        }
        Ok(())
    }

    pub(crate) fn record_retrieval(&mut self, index: u8, retrieval: Retrieval) {
        if retrieval != Retrieval::CouldNotAsk {
            self.cells[usize::from(index)] = retrieval;
        }
    }

    /// Returns the blob if its first 64 cells have been found.
    pub(crate) fn assemble_blob(&self) -> Option<Blob> {
        let is_complete = (0..RECOVERY_THRESHOLD as u8).all(|index| self.has_cell(index));
        is_complete.then(|| Blob::from_cells(&self.get_found_cells()))
    }

    pub(crate) fn has_cell(&self, index: u8) -> bool {
        self.cells[usize::from(index)].value().is_some()
    }

    pub(crate) fn get_found_cells(&self) -> Vec<Cell> {
        self.cells
            .iter()
            .filter_map(|retrieval| Cell::from_value(retrieval.value()?.clone()))
            .collect()
    }

    /// Whether fewer than [`RECOVERY_THRESHOLD`] cells can still exist.
    pub(crate) fn is_unrecoverable(&self) -> bool {
        self.cells.iter().filter(|retrieval| **retrieval != Retrieval::NotThere).count()
            < RECOVERY_THRESHOLD
    }

    pub(crate) async fn recover_cells(&self) -> Result<Vec<Cell>, RecoverError> {
        let cells = self.get_found_cells();
        match cells.len() {
            found if self.is_unrecoverable() => Err(RecoverError::Unavailable { found }),
            found @ ..RECOVERY_THRESHOLD => Err(RecoverError::Inconclusive { found }),
            found if found == usize::from(CELLS) => Ok(cells),
            found => run_blocking(move || kzg::recover_cells(&cells))
                .await
                .or(Err(RecoverError::Inconclusive { found })),
        }
    }
}
