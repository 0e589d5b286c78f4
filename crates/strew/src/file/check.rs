//! Counts the replicas of a file's samples, without fetching its content.

use std::time::Instant;

use futures::future::OptionFuture;
use strew_wire::{Key, Kind};

use super::{
    reader::{Reader, split_range},
    report::{FileCheck, FileError},
    transfer::BATCH_STRIPES,
};
use crate::{
    driver::Handle,
    protocol::{operation::Holders, query::SEARCH_WIDTH},
    samples::count_replicas,
    types::get::GetOptions,
};

/// The closest nodes that are asked for every shard. More are asked if all or none of them have it.
const NARROW_WIDTH: usize = 4;

pub(crate) async fn check_file(
    handle: &Handle,
    key: Key,
    options: &GetOptions,
    deadline: Option<Instant>,
) -> Result<FileCheck, FileError> {
    let reader = Reader::new(handle, None, key, options, deadline);
    let root = match OptionFuture::from((options.kind == Kind::CONTENT).then(|| reader.read_root()))
        .await
    {
        Some(Err(FileError::Malformed(_))) => None,
        result => result.transpose()?,
    };
    let info = root
        .as_ref()
        .map(|root| root.clamp_range(0..root.len, options.max_file).map(|_| root.get_info()));
    let mut check = FileCheck { file: info.transpose()?, ..FileCheck::default() };
    for holders in find_holders(handle, &[key], deadline).await? {
        if holders.is_empty() && options.kind != Kind::CONTENT {
            return Err(FileError::NotThere(key));
        }
        check.root_copies = holders.len() as u64;
        check.add_sample(&holders);
    }
    let Some(root) = &root else { return Ok(check) };
    for (index, layer) in root.layers.iter().enumerate() {
        for stripes in split_range(layer.find_stripes(&(0..layer.len)), BATCH_STRIPES) {
            let segment = reader.read_segment(root, index, stripes.clone()).await?;
            let keys = Vec::from_iter(
                stripes.clone().flat_map(|stripe| segment.get_keys(stripe)).copied(),
            );
            let mut all_holders = find_holders(handle, &keys, deadline).await?.into_iter();
            for stripe in stripes.map(|index| layer.get_stripe(index)) {
                let old_count = check.present_samples;
                all_holders
                    .by_ref()
                    .take(stripe.count_shards())
                    .for_each(|holders| check.add_sample(&holders));
                let margin = (check.present_samples - old_count) as i64 - stripe.data_count as i64;
                check.min_margin = check.min_margin.into_iter().chain([margin]).min();
            }
        }
    }
    Ok(check)
}

async fn find_holders(
    handle: &Handle,
    keys: &[Key],
    deadline: Option<Instant>,
) -> Result<Vec<Holders>, FileError> {
    let (mut results, _) = count_replicas(handle, keys, NARROW_WIDTH, deadline).await?;
    let needs_wide_search = |index: &usize| {
        results[*index].as_ref().is_none_or(|h| h.is_empty() || h.len() >= NARROW_WIDTH)
    };
    let indices = Vec::from_iter((0..keys.len()).filter(needs_wide_search));
    let wide_keys = Vec::from_iter(indices.iter().map(|index| keys[*index]));
    let (wide_results, failed_peers) =
        count_replicas(handle, &wide_keys, SEARCH_WIDTH, deadline).await?;
    indices.into_iter().zip(wide_results).for_each(|(index, holders)| results[index] = holders);
    let require_result = |(key, holders): (&Key, Option<Holders>)| {
        holders.ok_or_else(|| FileError::CouldNotAsk(*key, failed_peers.clone()))
    };
    keys.iter().zip(results).map(require_result).collect()
}

impl FileCheck {
    fn add_sample(&mut self, holders: &Holders) {
        self.samples += 1;
        self.present_samples += u64::from(!holders.is_empty());
        self.copies += holders.len() as u64;
        self.until = holders.iter().filter_map(|(_, until)| *until).chain(self.until).min();
    }
}
