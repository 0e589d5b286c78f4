//! The data of one slot, with the builder's and the samplers' calls.

use std::time::Duration;

use futures::{StreamExt, future};
use rand::{
    RngExt, SeedableRng,
    rngs::StdRng,
    seq::{SliceRandom, index},
};
use strew::{Bytes, GetOptions, Key, Kind, Node, Progress, PutOptions};
use strew_das::{
    BlockCommitments, BlockSampleOptions, CELL_BYTES, CELL_VALUE_BYTES, CELLS, Cell, Column,
    Commitment, Das, MAX_SEGMENT_CELLS, SamplingEvent,
};
use tokio::time::timeout;

use super::settings::{SLOT_DURATION, SlotRun, SlotStrategy, SlotWorkload};
use crate::{strategy::Originator, workload::samples};

const PANDAS_CELL_COUNT: usize = 512 * 512;
const PANDAS_CELL_BYTES: usize = 560;
const PANDAS_SAMPLE_COUNT: usize = 73;

/// The published data excludes what the builder withholds.
pub(super) enum Block {
    Peerdas { commitments: BlockCommitments, published: Vec<Column> },
    Content(ContentBlock),
}

/// A block of content samples. A sampler draws units, which are cells or the segments of a column.
pub(super) struct ContentBlock {
    keys: Vec<Key>,
    published: Vec<Bytes>,
    sample_size: usize,
    samples_per_unit: usize,
    drawn_unit_count: usize,
    has_subscriptions: bool,
}

impl Block {
    /// The cells have no valid proofs, since the nodes only charge the cost of verification.
    pub(super) fn generate_block(run: &SlotRun, withheld_share: f64, seed: u64) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let has_subscriptions = run.strategy == SlotStrategy::Iterative;
        if run.workload == SlotWorkload::Pandas || !has_subscriptions {
            let segment_count = usize::from(run.blobs).div_ceil(MAX_SEGMENT_CELLS);
            let (unit_count, samples_per_unit, sample_size, drawn_unit_count) = match run.workload {
                SlotWorkload::Pandas => {
                    (PANDAS_CELL_COUNT, 1, PANDAS_CELL_BYTES, PANDAS_SAMPLE_COUNT)
                }
                SlotWorkload::Peerdas => {
                    let size = usize::from(run.blobs) * CELL_VALUE_BYTES / segment_count;
                    (
                        CELLS.into(),
                        segment_count,
                        size,
                        BlockSampleOptions::default().column_count.into(),
                    )
                }
            };
            let values = samples(unit_count * samples_per_unit, sample_size, seed);
            let keys = values.iter().map(|value| Key::new(Kind::CONTENT, value)).collect();
            let published =
                remove_share(values.chunks(samples_per_unit).collect(), withheld_share, &mut rng)
                    .concat();
            return Self::Content(ContentBlock {
                keys,
                published,
                sample_size,
                samples_per_unit,
                drawn_unit_count,
                has_subscriptions,
            });
        }
        let commitments =
            BlockCommitments::from_iter((0..run.blobs).map(|_| Commitment(rng.random())));
        let build_column = |index: u8| {
            let build_cell = |commitment: &Commitment| {
                Cell::new(*commitment, index.into(), &[index; CELL_BYTES], &[0; 48])
                    .expect("fixed sizes")
            };
            Column { index, cells: commitments.as_slice().iter().map(build_cell).collect() }
        };
        let published =
            remove_share((0..CELLS).map(build_column).collect(), withheld_share, &mut rng);
        Self::Peerdas { commitments, published }
    }

    pub(super) fn get_commitments(&self) -> &[Commitment] {
        match self {
            Self::Peerdas { commitments, .. } => commitments.as_slice(),
            Self::Content(_) => &[],
        }
    }

    /// Returns whether all replicas are confirmed.
    pub(super) async fn publish_block(
        &self,
        builder: Node,
        recursive: Option<&Originator>,
    ) -> bool {
        let options = PutOptions { timeout: Some(SLOT_DURATION), ..PutOptions::default() };
        match (self, recursive) {
            (Self::Peerdas { commitments, published }, _) => {
                Das::new(builder).publish_columns(commitments, published, &options).await.is_ok()
            }
            (Self::Content(block), Some(originator)) => {
                let put = originator.put_values(&block.published, None, Progress::default());
                timeout(SLOT_DURATION, put).await.is_ok_and(|(_, error)| error.is_none())
            }
            (Self::Content(block), None) => {
                builder.put(block.published.clone(), &options).await.is_ok()
            }
        }
    }

    /// Returns the number of the columns or samples that were drawn, and of those that were verified.
    pub(super) async fn sample_block(
        &self,
        node: Node,
        timeout: Duration,
        seed: u64,
    ) -> (usize, usize) {
        match self {
            Self::Peerdas { commitments, .. } => {
                let options =
                    BlockSampleOptions { timeout, seed: Some(seed), ..Default::default() };
                let events = Das::new(node).sample_block(commitments, &options);
                let columns = events
                    .filter(|event| future::ready(matches!(event, Ok(SamplingEvent::Column(_)))));
                (options.column_count.into(), columns.count().await)
            }
            Self::Content(block) => block.sample_units(node, timeout, seed).await,
        }
    }
}

impl ContentBlock {
    async fn sample_units(&self, node: Node, timeout: Duration, seed: u64) -> (usize, usize) {
        let (rng, size) = (&mut StdRng::seed_from_u64(seed), self.samples_per_unit);
        let units = index::sample(rng, self.keys.len() / size, self.drawn_unit_count);
        let keys = Vec::from_iter(
            units.iter().flat_map(|unit| &self.keys[unit * size..][..size]).copied(),
        );
        let options = GetOptions {
            size: Some(self.sample_size),
            wait: timeout,
            timeout: Some(timeout),
            ..GetOptions::default()
        };
        let found_count = if self.has_subscriptions {
            node.subscribe_samples(keys, options)
                .filter(|sample| future::ready(sample.is_ok()))
                .count()
                .await
        } else {
            node.get(keys, &options)
                .await
                .iter()
                .flatten()
                .filter_map(|result| result.value())
                .count()
        };
        (self.drawn_unit_count * size, found_count)
    }
}

pub(super) fn remove_share<T>(mut items: Vec<T>, share: f64, rng: &mut StdRng) -> Vec<T> {
    items.shuffle(rng);
    items.truncate(items.len() - (share * items.len() as f64).round() as usize);
    items
}
