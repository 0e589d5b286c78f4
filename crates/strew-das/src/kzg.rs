//! KZG operations, using `c-kzg`. The synchronous functions block for up to 250 ms.

use std::{num::NonZeroUsize, thread};

use c_kzg::Bytes48;
use futures::{StreamExt, stream};

use crate::{
    blob::Blob,
    blocking::run_blocking,
    cell::{Cell, Commitment, RECOVERY_THRESHOLD},
    setup::get_setup,
};

/// Fewer than 64 distinct cells of one blob, or cells that are inconsistent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a blob requires {RECOVERY_THRESHOLD} of its cells, and there are {0} usable ones")]
pub struct TooFewCells(pub usize);

impl Blob {
    /// Its commitment.
    pub fn compute_commitment(&self) -> Commitment {
        let commitment =
            get_setup().blob_to_kzg_commitment(&self.to_c_kzg()).expect("a checked blob");
        Commitment(*commitment.to_bytes())
    }

    /// Its 128 cells, with their proofs.
    pub fn cells(&self) -> Vec<Cell> {
        let (cells, proofs) =
            get_setup().compute_cells_and_kzg_proofs(&self.to_c_kzg()).expect("a checked blob");
        assemble_cells(
            self.compute_commitment(),
            &cells[..],
            proofs.iter().map(|proof| *proof.to_bytes()),
        )
    }

    /// Its 128 cells, with the given commitment and proofs, which are not verified.
    pub(crate) fn extend_with_proofs(
        &self,
        commitment: Commitment,
        proofs: &[[u8; 48]],
    ) -> Vec<Cell> {
        let cells = get_setup().compute_cells(&self.to_c_kzg()).expect("a checked blob");
        assemble_cells(commitment, &cells[..], proofs.iter().copied())
    }

    /// Concatenates the first 64 of `cells`, which must be verified and have the indices 0 to 63.
    pub(crate) fn from_cells(cells: &[Cell]) -> Self {
        Self(cells[..RECOVERY_THRESHOLD].iter().flat_map(Cell::get_data).copied().collect())
    }

    fn to_c_kzg(&self) -> Box<c_kzg::Blob> {
        c_kzg::Blob::from_bytes(&self.0).expect("a checked blob").into()
    }
}

/// Whether the proofs of all `cells` are valid.
pub fn verify_cells(cells: &[Cell]) -> bool {
    let commitments: Vec<_> = cells.iter().map(|cell| Bytes48::from(cell.commitment().0)).collect();
    let proofs: Vec<_> = cells.iter().map(|cell| Bytes48::from(*cell.get_proof())).collect();
    let (indices, data) = split_cells(cells.iter());
    get_setup().verify_cell_kzg_proof_batch(&commitments, &indices, &data, &proofs).unwrap_or(false)
}

/// Returns whether each cell is valid, given that at least one is not. Uses bisection.
fn bisect_invalid_batch(cells: &[Cell]) -> Vec<bool> {
    if cells.len() <= 1 {
        return vec![false; cells.len()];
    }
    let (left, right) = cells.split_at(cells.len() / 2);
    match verify_cells(left) {
        true => [vec![true; left.len()], bisect_invalid_batch(right)].concat(),
        false => [bisect_invalid_batch(left), verify_each(right)].concat(),
    }
}

/// Returns whether each cell is valid.
pub(crate) fn verify_each(cells: &[Cell]) -> Vec<bool> {
    if verify_cells(cells) { vec![true; cells.len()] } else { bisect_invalid_batch(cells) }
}

/// Computes the 128 cells of each blob with their proofs, on all cores.
pub async fn prove_blobs(blobs: Vec<Blob>) -> Vec<Vec<Cell>> {
    let core_count = thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let tasks: Vec<_> = blobs.into_iter().map(|blob| run_blocking(move || blob.cells())).collect();
    stream::iter(tasks).buffered(core_count).collect().await
}

/// All cells of a blob from any 64 verified ones, in any order.
pub fn recover_cells(cells: &[Cell]) -> Result<Vec<Cell>, TooFewCells> {
    let commitment = cells.first().ok_or(TooFewCells(0))?.commitment();
    let mut cells: Vec<_> = cells.iter().filter(|cell| cell.commitment() == commitment).collect();
    cells.sort_by_key(|cell| cell.get_index());
    cells.dedup_by_key(|cell| cell.get_index());
    let (indices, data) = split_cells(cells.iter().copied());
    let (all_cells, proofs) = get_setup()
        .recover_cells_and_kzg_proofs(&indices, &data)
        .or(Err(TooFewCells(cells.len())))?;
    Ok(assemble_cells(commitment, &all_cells[..], proofs.iter().map(|proof| *proof.to_bytes())))
}

fn split_cells<'a>(cells: impl Iterator<Item = &'a Cell>) -> (Vec<u64>, Vec<c_kzg::Cell>) {
    cells.map(|cell| (u64::from(cell.get_index()), c_kzg::Cell::new(*cell.get_data()))).unzip()
}

fn assemble_cells(
    commitment: Commitment,
    cells: &[c_kzg::Cell],
    proofs: impl Iterator<Item = [u8; 48]>,
) -> Vec<Cell> {
    let cell = |(index, (cell, proof)): (_, (&c_kzg::Cell, [u8; 48]))| {
        Cell::new(commitment, index, &cell.to_bytes(), &proof).expect("fixed sizes")
    };
    (0..).zip(cells.iter().zip(proofs)).map(cell).collect()
}
