//! Publishes the columns of a block.

use futures::future::join_all;
use strew::{Bytes, PutOptions};

use super::{
    commitments::{BlockCommitments, BlockError},
    reading::Column,
    segment::{MAX_SEGMENT_CELLS, SEGMENT, join_cells},
};
use crate::{
    blob::Blob,
    blocking::run_blocking,
    cell::{CELLS, Cell, Commitment},
    das::Das,
};

/// A blob as an execution client returns it to a block builder.
#[derive(Clone, Debug)]
pub struct ProvenBlob {
    /// The blob.
    pub blob: Blob,
    /// Its commitment.
    pub commitment: Commitment,
    /// The proofs of its 128 cells.
    pub proofs: Vec<[u8; 48]>,
}

/// Blocks, on a node that also has a [`SegmentValidator`](crate::SegmentValidator).
impl Das {
    /// Extends the blobs of a block, and stores its columns. It computes no proof, and sends the
    /// first blobs while it extends the others. The receivers verify the proofs.
    pub async fn publish_block(
        &self,
        blobs: &[ProvenBlob],
        options: &PutOptions,
    ) -> Result<BlockCommitments, BlockError> {
        if let Some(blob) = blobs.iter().find(|blob| blob.proofs.len() != usize::from(CELLS)) {
            return Err(BlockError::ProofCount(blob.proofs.len()));
        }
        let publish_group = async |group: Vec<ProvenBlob>| {
            let extend =
                |blob: &ProvenBlob| blob.blob.extend_with_proofs(blob.commitment, &blob.proofs);
            let rows: Vec<Vec<Cell>> =
                run_blocking(move || group.iter().map(extend).collect()).await;
            let join_column = |index| join_cells(rows.iter().map(|row| &row[usize::from(index)]));
            self.put_segments((0..CELLS).map(join_column).collect(), options).await
        };
        // A group that fails does not stop the others.
        let groups = blobs.chunks(MAX_SEGMENT_CELLS).map(<[_]>::to_vec);
        let results = join_all(Vec::from_iter(groups.map(publish_group))).await;
        results.into_iter().collect::<Result<(), _>>()?;
        Ok(blobs.iter().map(|blob| blob.commitment).collect())
    }

    /// Stores columns of `block` that the caller already has.
    pub async fn publish_columns(
        &self,
        block: &BlockCommitments,
        columns: &[Column],
        options: &PutOptions,
    ) -> Result<(), BlockError> {
        let is_malformed = |Column { index, cells }: &Column| {
            let names = cells.iter().map(|cell| (cell.commitment(), cell.get_index()));
            names.ne(block.as_slice().iter().map(|commitment| (*commitment, *index)))
        };
        if let Some(position) = columns.iter().position(is_malformed) {
            return Err(BlockError::MalformedColumn(position));
        }
        let segments = columns.iter().flat_map(|column| column.cells.chunks(MAX_SEGMENT_CELLS));
        self.put_segments(segments.map(|cells| join_cells(cells.iter())).collect(), options).await
    }

    async fn put_segments(
        &self,
        segments: Vec<Bytes>,
        options: &PutOptions,
    ) -> Result<(), BlockError> {
        self.get_node().put(segments, &PutOptions { kind: SEGMENT, ..options.clone() }).await?;
        Ok(())
    }
}
