//! Segments: the samples that a column is stored as.
//!
//! A segment is the cells of up to seven consecutive blobs in one column, concatenated. It fits one
//! burst of packets, is verified as one batch, and is small enough to spread the load evenly.

use std::{borrow::Cow, sync::Arc};

use strew::{Bytes, Key, Kind, NodeId, Validator, Validity, async_trait};

use crate::{
    cell::{CELL_VALUE_BYTES, Cell, Commitment, NAME_BYTES},
    validator::CellValidator,
};

/// The kind of the samples that are segments of columns.
pub const SEGMENT: Kind = Kind(2);

/// The number of cells in a full segment.
pub const MAX_SEGMENT_CELLS: usize = 7;

/// The name of a segment is the names of its cells.
pub(super) fn compute_segment_key(commitments: &[Commitment], column: u8) -> Key {
    let names = commitments.iter().flat_map(|commitment| commitment.0.into_iter().chain([column]));
    Key::new(SEGMENT, &Vec::from_iter(names))
}

pub(super) fn join_cells<'a>(cells: impl Iterator<Item = &'a Cell>) -> Bytes {
    Vec::from_iter(cells.map(|cell| Bytes::from(cell.clone()))).concat().into()
}

pub(super) fn split_segment(segment: &Bytes) -> impl Iterator<Item = Cell> {
    segment.chunks(CELL_VALUE_BYTES).filter_map(|cell| Cell::from_value(segment.slice_ref(cell)))
}

/// The [`Validator`] of [`SEGMENT`]s, which has a [`CellValidator`] verify their cells.
#[derive(Debug)]
pub struct SegmentValidator(pub Arc<CellValidator>);

#[async_trait]
impl Validator for SegmentValidator {
    fn kind(&self) -> Kind {
        SEGMENT
    }

    fn name<'a>(&self, value: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        let cells = value.chunks(CELL_VALUE_BYTES);
        let is_well_formed =
            (1..=MAX_SEGMENT_CELLS).contains(&cells.len()) && cells.clone().all(Cell::is_value);
        is_well_formed.then(|| cells.flat_map(|cell| &cell[..NAME_BYTES]).copied().collect())
    }

    async fn verify(&self, values: &[Bytes]) -> Vec<Validity> {
        self.verify_from(values, &vec![NodeId([0; 32]); values.len()]).await
    }

    async fn verify_from(&self, values: &[Bytes], senders: &[NodeId]) -> Vec<Validity> {
        let (cells, senders): (Vec<Bytes>, Vec<NodeId>) = (values.iter().zip(senders))
            .flat_map(|(value, sender)| {
                value.chunks(CELL_VALUE_BYTES).map(|cell| (value.slice_ref(cell), *sender))
            })
            .unzip();
        let mut validities = self.0.verify_from(&cells, &senders).await.into_iter();
        let combine_validities = |value: &Bytes| {
            let validities =
                Vec::from_iter(validities.by_ref().take(value.len().div_ceil(CELL_VALUE_BYTES)));
            let mut failures = [Validity::Invalid, Validity::Unknown].into_iter();
            failures.find(|failure| validities.contains(failure)).unwrap_or(Validity::Valid)
        };
        values.iter().map(combine_validities).collect()
    }
}
