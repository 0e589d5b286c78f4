//! Fetches the data shards of stripes, and restores from parity those that are late or lost.

use std::{ops::Range, time::Instant};

use bytes::Bytes;
use strew_wire::{Key, Kind};

use super::{layout::Stripe, report::FileError, retry::Backoff};
use crate::{
    driver::Handle,
    protocol::{
        job::Sample,
        operation::{Quorums, SearchLimits},
    },
    samples::search_samples,
    types::get::{GetError, GetOptions, Retrieval},
};

/// The closest nodes that are asked for a shard while parity can replace it.
const NARROW_WIDTH: usize = 3;

/// In a network of up to this many nodes, one of them may hold enough shards to restore a stripe.
const MAX_LOCAL_READ_NODE_COUNT: usize = 4;

/// A stripe of which some bytes are required.
pub(super) struct PartialStripe<'a> {
    stripe: Stripe,
    keys: &'a [Key],
    bytes: Range<usize>,
    shards: Vec<Option<Bytes>>,
    /// Whether each shard has been found to be absent from the network.
    is_absent: Vec<bool>,
}

#[derive(Clone, Copy, PartialEq)]
enum Round {
    /// Requests the required data shards from their closest nodes, and does not wait for the slowest.
    Data,
    /// The same for about twice as many shards as each incomplete stripe lacks.
    Parity,
    /// Searches for all other shards, until each stripe has enough.
    Complete,
}

/// Returns once every stripe has its required data shards.
pub(super) async fn fetch_shards(
    handle: &Handle,
    stripes: &mut [PartialStripe<'_>],
    options: &GetOptions,
    deadline: Option<Instant>,
) -> Result<(), FileError> {
    let has_parity = stripes.iter().all(|stripe| stripe.stripe.parity_count > 0);
    let mut rounds = [Round::Data, Round::Parity].into_iter().filter(|_| has_parity);
    let (mut stripes, mut backoff) = (Vec::from_iter(stripes), Backoff::new(deadline));
    while !stripes.is_empty() {
        let round = rounds.next().unwrap_or(Round::Complete);
        let mut indices = Vec::from_iter(stripes.iter().map(|stripe| stripe.select_shards(round)));
        if round == Round::Data
            && handle.lock_state().view.count_contacts() <= MAX_LOCAL_READ_NODE_COUNT
        {
            for (stripe, indices) in stripes.iter().zip(&mut indices) {
                *indices =
                    stripe.find_local_shards(handle).await?.unwrap_or(std::mem::take(indices));
            }
        }
        let (mut keys, mut quorums) = (Vec::new(), Quorums::default());
        for (stripe, indices) in stripes.iter().zip(&indices) {
            let start = keys.len();
            keys.extend(indices.iter().map(|index| stripe.keys[*index]));
            if round != Round::Data && has_parity {
                quorums.add_group(&keys[start..], stripe.count_missing());
            }
        }
        let limits = match round {
            Round::Complete => SearchLimits { quorums, ..SearchLimits::default() },
            _ => SearchLimits { quorums, width: NARROW_WIDTH, skips_tail: true },
        };
        let report = search_samples(handle, &keys, options, limits, deadline).await?;
        let mut retrievals = report.retrievals.into_iter();
        for (stripe, indices) in stripes.iter_mut().zip(indices) {
            for (index, retrieval) in indices.into_iter().zip(&mut retrievals) {
                stripe.is_absent[index] =
                    round == Round::Complete && retrieval == Retrieval::NotThere;
                stripe.insert_shard(index, retrieval.value().cloned())?;
            }
            stripe.restore_data_shards()?;
        }
        stripes.retain(|stripe| stripe.find_missing_key().is_some());
        let lost = stripes.iter().find(|stripe| stripe.is_lost());
        if let Some(key) = lost.and_then(|stripe| stripe.find_absent_key()) {
            return Err(FileError::NotThere(key));
        }
        if let Some(key) = stripes.first().and_then(|stripe| stripe.find_missing_key())
            && round == Round::Complete
        {
            let missing_count = stripes.iter().map(|stripe| stripe.count_missing()).sum();
            backoff.wait_for_get_retry(handle, key, missing_count, report.failed_peers).await?;
        }
    }
    Ok(())
}

impl<'a> PartialStripe<'a> {
    pub(super) fn new(stripe: Stripe, keys: &'a [Key], bytes: Range<usize>) -> Self {
        Self {
            stripe,
            keys,
            bytes,
            shards: vec![None; keys.len()],
            is_absent: vec![false; keys.len()],
        }
    }

    pub(super) fn count_bytes(&self) -> usize {
        self.bytes.len()
    }

    pub(super) fn iter_required_shards(&self) -> impl Iterator<Item = Sample> {
        self.get_required_indices()
            .filter_map(|index| Some((self.keys[index], self.shards[index].clone()?)))
    }

    pub(super) fn append_bytes(&self, output: &mut Vec<u8>) {
        let Self { stripe, bytes, .. } = self;
        for (index, shard) in
            self.get_required_indices().filter_map(|i| Some((i, self.shards[i].as_ref()?)))
        {
            let clamp_offset = |offset: usize| {
                offset.saturating_sub(index * stripe.chunk_size).min(stripe.chunk_size)
            };
            output.extend_from_slice(
                &stripe.get_chunk(shard)[clamp_offset(bytes.start)..clamp_offset(bytes.end)],
            );
        }
    }

    /// The indices of the data shards that contain the required bytes.
    fn get_required_indices(&self) -> Range<usize> {
        self.bytes.start / self.stripe.chunk_size..self.bytes.end.div_ceil(self.stripe.chunk_size)
    }

    /// The number of further shards that would restore the whole stripe.
    fn count_missing(&self) -> usize {
        self.stripe.data_count.saturating_sub(self.shards.iter().flatten().count())
    }

    fn find_missing_key(&self) -> Option<Key> {
        self.get_required_indices()
            .find(|index| self.shards[*index].is_none())
            .map(|index| self.keys[index])
    }

    fn find_absent_key(&self) -> Option<Key> {
        self.get_required_indices()
            .find(|index| self.is_absent[*index])
            .map(|index| self.keys[index])
    }

    fn is_lost(&self) -> bool {
        self.is_absent.iter().filter(|is_absent| **is_absent).count() > self.stripe.parity_count
    }

    /// Returns enough shards to restore the stripe, if the node's own store has them.
    async fn find_local_shards(&self, handle: &Handle) -> Result<Option<Vec<usize>>, GetError> {
        let sizes = handle.get_config().store.sizes(self.keys, handle.get_clock().now()).await?;
        let held = (0..self.keys.len()).zip(sizes).filter_map(|(index, size)| size.map(|_| index));
        let held = Vec::from_iter(held.take(self.stripe.data_count));
        Ok((held.len() == self.stripe.data_count).then_some(held))
    }

    fn select_shards(&self, round: Round) -> Vec<usize> {
        let is_pending = |index: &usize| self.shards[*index].is_none() && !self.is_absent[*index];
        let required = self.get_required_indices().filter(is_pending);
        let others = (0..self.keys.len())
            .filter(is_pending)
            .filter(|index| !self.get_required_indices().contains(index));
        let other_count = match round {
            _ if self.stripe.parity_count == 0 => 0,
            Round::Data => 0,
            Round::Parity => 2 * self.count_missing() + 2,
            Round::Complete => usize::MAX,
        };
        required.chain(others.take(other_count)).collect()
    }

    fn insert_shard(&mut self, index: usize, shard: Option<Bytes>) -> Result<(), FileError> {
        if shard.as_ref().is_some_and(|shard| shard.len() != self.stripe.get_shard_size(index)) {
            return Err(FileError::Malformed(self.keys[index]));
        }
        self.shards[index] = shard;
        Ok(())
    }

    fn restore_data_shards(&mut self) -> Result<(), FileError> {
        let Some(key) = self.find_missing_key().filter(|_| self.count_missing() == 0) else {
            return Ok(());
        };
        for (index, shard) in
            self.stripe.restore_shards(&self.shards).ok_or(FileError::Malformed(key))?
        {
            if Key::new(Kind::CONTENT, &shard) != self.keys[index] {
                return Err(FileError::Malformed(self.keys[index]));
            }
            self.shards[index] = Some(shard);
        }
        Ok(())
    }
}
