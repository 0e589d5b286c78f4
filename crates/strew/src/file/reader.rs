//! Reads a range of a file, and writes it to a stream.

use std::{ops::Range, sync::Arc, time::Instant};

use bytes::Bytes;
use futures::{FutureExt, StreamExt, TryStreamExt, future::BoxFuture, stream};
use strew_wire::{Key, Kind};
use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::{
    fetch::{PartialStripe, fetch_shards},
    layout::{FILE_CHUNK, FileFormat, KEY_SIZE, Layer, Root, parse_keys},
    report::{FileError, FileInfo},
    retry::get_with_retries,
    transfer::{BATCH_STRIPES, MAX_CONCURRENT_BATCHES, pin_samples, run_io_until_deadline},
};
use crate::{
    driver::Handle,
    hold_guard::HoldGuard,
    types::{get::GetOptions, progress::Progress},
};

/// The keys of this many stripes are fetched together.
const SEGMENT_STRIPES: usize = 16 * BATCH_STRIPES;

pub(crate) struct Reader<'a> {
    handle: &'a Handle,
    /// If it is given, the root and the data shards are pinned under it.
    hold_guard: Option<&'a HoldGuard>,
    key: Key,
    options: GetOptions,
    /// Counts the data shards of the file itself.
    progress: Progress,
    deadline: Option<Instant>,
}

/// Consecutive stripes of one layer, with their keys.
pub(super) struct Segment {
    pub(super) layer: Layer,
    pub(super) stripes: Range<u64>,
    keys: Vec<Key>,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(
        handle: &'a Handle,
        hold_guard: Option<&'a HoldGuard>,
        key: Key,
        options: &GetOptions,
        deadline: Option<Instant>,
    ) -> Self {
        let progress = options.progress.clone();
        let options = GetOptions {
            kind: Kind::CONTENT,
            size: Some(FILE_CHUNK + 1),
            part_of: Some(key),
            max_bytes: 4 * BATCH_STRIPES * FileFormat::Plain.get_stripe_size(),
            progress: Progress::default(),
            ..options.clone()
        };
        Self { handle, hold_guard, key, options, progress, deadline }
    }

    pub(crate) async fn read_root(&self) -> Result<Root, FileError> {
        let values =
            get_with_retries(self.handle, &[self.key], &self.options, self.deadline).await?;
        let sample = Bytes::from(values.concat());
        let root = Root::decode(&sample).ok_or(FileError::Malformed(self.key))?;
        pin_samples(self.hold_guard, vec![(self.key, sample)]).await.map(|()| root)
    }

    /// Writes the part of `range` that is within the file to `sink`, and returns its length.
    pub(crate) async fn read_range(
        &self,
        root: &Root,
        range: Range<u64>,
        mut sink: impl AsyncWrite + Unpin,
    ) -> Result<u64, FileError> {
        let range = root.clamp_range(range, self.options.max_file)?;
        let Some(layer) = root.layers.first() else {
            let bytes = self.read_bytes(root, 0, range).await?;
            return self.write_bytes(&mut sink, &bytes).await.map(|()| bytes.len() as u64);
        };
        let count_chunks =
            |range: &Range<u64>| (range.end - range.start).div_ceil(FILE_CHUNK as u64);
        self.progress.add_to_total(count_chunks(&range));
        let split_segment = |segment: Segment| {
            let (batches, segment) =
                (split_range(segment.stripes.clone(), BATCH_STRIPES), Arc::new(segment));
            stream::iter(batches.map(move |batch| Ok::<_, FileError>((segment.clone(), batch))))
        };
        let range = &range;
        let mut batches = stream::iter(split_range(layer.find_stripes(range), SEGMENT_STRIPES))
            .then(|stripes| self.read_segment(root, 0, stripes))
            .map_ok(split_segment)
            .try_flatten()
            .map_ok(|(segment, batch): (Arc<Segment>, _)| async move {
                self.read_stripes(&segment, batch, range).await
            })
            .try_buffered(MAX_CONCURRENT_BATCHES)
            .boxed();
        let mut end = range.start;
        while let Some(bytes) = batches.try_next().await? {
            self.write_bytes(&mut sink, &bytes).await?;
            let done_count = count_chunks(&(range.start..end));
            end += bytes.len() as u64;
            self.progress.advance((count_chunks(&(range.start..end)) - done_count) as usize);
        }
        Ok(end - range.start)
    }

    /// Reads the keys of these stripes of the layer with this index.
    pub(super) async fn read_segment(
        &self,
        root: &Root,
        index: usize,
        stripes: Range<u64>,
    ) -> Result<Segment, FileError> {
        let layer = root.layers[index];
        let keys = parse_keys(&self.read_bytes(root, index + 1, layer.find_keys(&stripes)).await?);
        Ok(Segment { layer, stripes, keys })
    }

    /// Reads `range` of the layer with this index into memory.
    fn read_bytes<'b>(
        &'b self,
        root: &'b Root,
        index: usize,
        range: Range<u64>,
    ) -> BoxFuture<'b, Result<Vec<u8>, FileError>> {
        async move {
            let Some(layer) = root.layers.get(index) else {
                return Ok(root.top[range.start as usize..range.end as usize].to_vec());
            };
            let segment = self.read_segment(root, index, layer.find_stripes(&range)).await?;
            self.read_stripes(&segment, segment.stripes.clone(), &range).await
        }
        .boxed()
    }

    /// Returns the bytes of these stripes that are within `range` of their layer.
    pub(super) async fn read_stripes(
        &self,
        segment: &Segment,
        stripes: impl Iterator<Item = u64>,
        range: &Range<u64>,
    ) -> Result<Vec<u8>, FileError> {
        let create_stripe = |index: u64| {
            let (stripe, start) = (
                segment.layer.get_stripe(index),
                index * segment.layer.format.get_stripe_size() as u64,
            );
            let clamp_offset =
                |offset: u64| offset.saturating_sub(start).min(stripe.len as u64) as usize;
            PartialStripe::new(
                stripe,
                segment.get_keys(index),
                clamp_offset(range.start)..clamp_offset(range.end),
            )
        };
        let mut stripes = Vec::from_iter(stripes.map(create_stripe));
        fetch_shards(self.handle, &mut stripes, &self.options, self.deadline).await?;
        let shards = stripes.iter().flat_map(PartialStripe::iter_required_shards);
        pin_samples(self.hold_guard, shards.take_while(|_| self.hold_guard.is_some()).collect())
            .await?;
        let mut bytes = Vec::with_capacity(stripes.iter().map(PartialStripe::count_bytes).sum());
        stripes.iter().for_each(|stripe| stripe.append_bytes(&mut bytes));
        Ok(bytes)
    }

    async fn write_bytes(
        &self,
        sink: &mut (impl AsyncWrite + Unpin),
        bytes: &[u8],
    ) -> Result<(), FileError> {
        run_io_until_deadline(self.deadline, sink.write_all(bytes)).await?;
        run_io_until_deadline(self.deadline, sink.flush()).await
    }
}

impl Root {
    pub(crate) fn get_info(&self) -> FileInfo {
        FileInfo { len: self.len, format: self.format }
    }

    /// Returns the part of `range` that is within the file, unless it is longer than `limit`.
    pub(crate) fn clamp_range(
        &self,
        range: Range<u64>,
        limit: u64,
    ) -> Result<Range<u64>, FileError> {
        let (offset, end) = (range.start, range.end.min(self.len).max(range.start));
        match end - offset {
            _ if offset > self.len => Err(FileError::OutOfRange { offset, len: self.len }),
            len if len > limit => Err(FileError::TooLarge { len, limit }),
            _ => Ok(offset..end),
        }
    }
}

impl Segment {
    pub(super) fn get_keys(&self, stripe: u64) -> &[Key] {
        let first = self.layer.find_keys(&self.stripes).start;
        let Range { start, end } = self.layer.find_keys(&(stripe..stripe + 1));
        &self.keys[((start - first) / KEY_SIZE) as usize..((end - first) / KEY_SIZE) as usize]
    }
}

pub(super) fn split_range(range: Range<u64>, size: usize) -> impl Iterator<Item = Range<u64>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size as u64))
}
