//! Fetches and samples the columns of a block, and reads its blobs.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use futures::{Stream, StreamExt, TryStreamExt, future, stream};
use rand::{SeedableRng, rngs::StdRng, seq::index};
use strew::{Bytes, GetError, GetOptions, Key, Retrieval};
use tokio::time::Instant;

use super::{
    commitments::{BlockCommitments, VersionedHash},
    segment::{MAX_SEGMENT_CELLS, SEGMENT, compute_segment_key, split_segment},
};
use crate::{
    blob::Blob,
    cell::{CELL_VALUE_BYTES, CELLS, Cell, RECOVERY_THRESHOLD},
    das::Das,
    sampling::compute_doubt,
    search::{RecoverError, Search},
};

/// The cells with one index of all blobs of a block, in the order of the blobs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    /// The index, below 128.
    pub index: u8,
    /// The cells.
    pub cells: Vec<Cell>,
}

/// The options of [`Das::sample_block`].
#[derive(Clone, Copy, Debug)]
pub struct BlockSampleOptions {
    /// The number of columns to draw, up to 128. Default: 8, as `SAMPLES_PER_SLOT`.
    pub column_count: u8,
    /// The time limit for the verdict. Default: 4 s.
    pub timeout: Duration,
    /// Makes the draw predictable, for simulations. Default: a secure generator.
    pub seed: Option<u64>,
}

impl Default for BlockSampleOptions {
    fn default() -> Self {
        Self { column_count: 8, timeout: Duration::from_secs(4), seed: None }
    }
}

/// An item of [`Das::sample_block`].
#[derive(Clone, Debug, PartialEq)]
pub enum SamplingEvent {
    /// A drawn column has been verified.
    Column(Column),
    /// The last item.
    Verdict(BlockVerdict),
}

/// The result of sampling a block.
#[derive(Clone, Debug, PartialEq)]
pub enum BlockVerdict {
    /// Every drawn column has been verified.
    Available {
        /// The probability of this result for a block that cannot be recovered.
        doubt: f64,
    },
    /// These drawn columns have not been found in time.
    Missing(Vec<u8>),
}

/// Collects the segments of some columns.
struct Assembler {
    columns_by_key: HashMap<Key, u8>,
    keys_by_column: BTreeMap<u8, Vec<Key>>,
    segments: HashMap<Key, Bytes>,
}

impl Assembler {
    fn new(block: &BlockCommitments, indices: &BTreeSet<u8>) -> Self {
        let list_keys =
            |index| Vec::from_iter(block.iter_groups().map(|g| compute_segment_key(g, index)));
        let keys_by_column =
            BTreeMap::from_iter(indices.iter().map(|index| (*index, list_keys(*index))));
        let pairs =
            keys_by_column.iter().flat_map(|(index, keys)| keys.iter().map(|key| (*key, *index)));
        Self { columns_by_key: pairs.collect(), keys_by_column, segments: HashMap::new() }
    }

    /// Returns the column that the segment completes.
    fn insert_segment(&mut self, key: Key, segment: Bytes) -> Option<Column> {
        self.segments.insert(key, segment);
        let index = *self.columns_by_key.get(&key)?;
        let segments: Option<Vec<_>> =
            self.keys_by_column.get(&index)?.iter().map(|key| self.segments.get(key)).collect();
        Some(Column { index, cells: segments?.into_iter().flat_map(split_segment).collect() })
    }
}

impl Das {
    /// Yields each of these columns as soon as it is verified, and ends after `timeout` at the latest.
    /// It may start before the builder does. Indices above 127 are ignored.
    pub fn fetch_columns<I: IntoIterator<Item = u8>>(
        &self,
        block: &BlockCommitments,
        indices: I,
        timeout: Duration,
    ) -> impl Stream<Item = Result<Column, GetError>> + Send + Unpin + use<I> {
        let indices = BTreeSet::from_iter(indices.into_iter().filter(|index| *index < CELLS));
        let mut assembler = Assembler::new(block, &indices);
        let keys = assembler.columns_by_key.keys().copied().collect();
        let options = GetOptions {
            wait: timeout,
            ..build_get_options(block.as_slice().len(), Some(timeout))
        };
        // The columns of a block without blobs are empty.
        let empty_columns = indices.into_iter().filter({
            let is_empty = block.as_slice().is_empty();
            move |_| is_empty
        });
        let columns = self.get_node().subscribe_samples(keys, options).try_filter_map(
            move |(key, segment)| future::ok(assembler.insert_segment(key, segment)),
        );
        stream::iter(empty_columns.map(|index| Ok(Column { index, cells: Vec::new() })))
            .chain(columns)
    }

    /// Draws columns and fetches them. It yields each as soon as it is verified, and then the verdict.
    ///
    /// ```no_run
    /// # async fn run(das: strew_das::Das, block: strew_das::BlockCommitments) -> Result<(), strew::GetError> {
    /// use futures::TryStreamExt;
    /// use strew_das::SamplingEvent;
    ///
    /// let mut events = das.sample_block(&block, &Default::default());
    /// while let Some(event) = events.try_next().await? {
    ///     match event {
    ///         SamplingEvent::Column(column) => println!("column {} is verified", column.index),
    ///         SamplingEvent::Verdict(verdict) => println!("{verdict:?}"),
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub fn sample_block(
        &self,
        block: &BlockCommitments,
        options: &BlockSampleOptions,
    ) -> impl Stream<Item = Result<SamplingEvent, GetError>> + Send + Unpin + use<> {
        let mut rng = options.seed.map_or_else(rand::make_rng, StdRng::seed_from_u64);
        let count = options.column_count.min(CELLS).into();
        let mut missing = BTreeSet::from_iter(
            index::sample(&mut rng, CELLS.into(), count).iter().map(|i| i as u8),
        );
        let columns = self.fetch_columns(block, missing.clone(), options.timeout).map_ok(Some);
        columns.chain(stream::iter([Ok(None)])).map_ok(move |column| match column {
            Some(column) => {
                missing.remove(&column.index);
                SamplingEvent::Column(column)
            }
            None if missing.is_empty() => {
                SamplingEvent::Verdict(BlockVerdict::Available { doubt: compute_doubt(count) })
            }
            None => {
                SamplingEvent::Verdict(BlockVerdict::Missing(missing.iter().copied().collect()))
            }
        })
    }

    /// Reads a blob from the first 64 columns of its block, or else recovers it from any. Returns
    /// `None` if the block has no such blob. The first of those searches gets half of `timeout`.
    pub async fn get_block_blob(
        &self,
        block: &BlockCommitments,
        hash: VersionedHash,
        timeout: Option<Duration>,
    ) -> Result<Option<Blob>, RecoverError> {
        let mut positions =
            block.iter_groups().flat_map(|group| (0..group.len()).map(move |i| (group, i)));
        let Some((group, row)) = positions.find(|(group, row)| hash == group[*row].into()) else {
            return Ok(None);
        };
        let (start, mut search) = (Instant::now(), self.start_search(group[row]).await);
        for (end, divisor) in [(RECOVERY_THRESHOLD as u8, 2), (CELLS, 1)] {
            let timeout = timeout.map(|timeout| timeout.saturating_sub(start.elapsed()) / divisor);
            let options = build_get_options(group.len(), timeout);
            let indices = Vec::from_iter((0..end).filter(|index| !search.has_cell(*index)));
            let keys =
                Vec::from_iter(indices.iter().map(|index| compute_segment_key(group, *index)));
            let retrievals = self.get_node().get(keys, &options).await?;
            record_segments(&mut search, indices.into_iter().zip(retrievals), row);
            if let Some(blob) = search.assemble_blob() {
                return Ok(Some(blob));
            }
        }
        Ok(Some(Blob::from_cells(&search.recover_cells().await?)))
    }
}

/// Records the cell at `row` of each segment.
fn record_segments(
    search: &mut Search,
    results: impl Iterator<Item = (u8, Retrieval)>,
    row: usize,
) {
    for (index, retrieval) in results {
        let cell = retrieval.value().and_then(|segment| split_segment(segment).nth(row));
        search
            .record_retrieval(index, cell.map_or(retrieval, |cell| Retrieval::Found(cell.into())));
    }
}

fn build_get_options(blob_count: usize, timeout: Option<Duration>) -> GetOptions {
    let size = Some(blob_count.min(MAX_SEGMENT_CELLS) * CELL_VALUE_BYTES);
    GetOptions { kind: SEGMENT, size, timeout, ..GetOptions::default() }
}
