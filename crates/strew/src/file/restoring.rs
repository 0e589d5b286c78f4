//! Renews the samples of a file by key, and encodes again only the stripes that have lost a replica.

use strew_wire::{Key, Kind};

use super::{
    layout::Root,
    placement::plan_replicas,
    reader::{Reader, Segment, split_range},
    report::{FileError, FileReport},
    transfer::BATCH_STRIPES,
    writer::{Summary, Writer},
};
use crate::{
    driver::Handle,
    protocol::job::Sample,
    samples::{PutRequest, renew_leases},
    types::{get::GetOptions, put::KeysMode},
};

/// The other stripes are still restored after one has too few replicas.
pub(crate) async fn restore_file(
    handle: &Handle,
    key: Key,
    mut request: PutRequest,
    max_file: u64,
) -> Result<FileReport, FileError> {
    let reader = Reader::new(handle, None, key, &GetOptions::default(), request.deadline);
    let root = reader.read_root().await?;
    root.clamp_range(0..root.len, max_file)?;
    (request.options.kind, request.options.keys) = (Kind::CONTENT, KeysMode::Always);
    let (writer, mut summary) =
        (Writer::new_restoring(handle, request.clone()), Summary::default());
    for (index, layer) in root.layers.iter().enumerate() {
        for stripes in split_range(layer.find_stripes(&(0..layer.len)), BATCH_STRIPES) {
            let segment = reader.read_segment(&root, index, stripes.clone()).await?;
            let list_shards = |stripe| {
                (
                    layer.get_stripe(stripe),
                    segment.get_keys(stripe).iter().map(|key| (*key, ())).collect(),
                )
            };
            let (shards, replicas) = (stripes.map(list_shards).collect(), request.options.replicas);
            let (min_replicas, groups) = plan_replicas(shards, replicas, &handle.lock_state().view);
            for (shards, extra_count) in
                groups.into_iter().zip(0..).filter(|(group, _)| !group.is_empty())
            {
                let request = request
                    .clone_with_replicas(min_replicas, min_replicas.saturating_add(extra_count));
                request.options.progress.add_to_total(shards.len() as u64);
                let keys = shards.into_iter().map(|(key, ())| key).collect();
                let renewal = renew_leases(handle, keys, &request).await?;
                summary.add_summary(Summary {
                    copies: renewal.copies,
                    until: Some(renewal.until),
                    error: None,
                });
                let samples = encode_shards(&reader, &segment, &renewal.lacking_keys).await?;
                if samples.len() < renewal.lacking_keys.len() {
                    return Err(FileError::Malformed(key));
                }
                summary.add_summary(writer.put_samples(&samples, &request).await?);
            }
        }
    }
    writer.put_root((key, Root::encode(root.format, root.len, &root.top)), root.len, summary).await
}

/// Returns the shards of `segment` that have one of the sorted `keys`.
async fn encode_shards(
    reader: &Reader<'_>,
    segment: &Segment,
    keys: &[Key],
) -> Result<Vec<Sample>, FileError> {
    let is_listed = |key: &Key| keys.binary_search(key).is_ok();
    let indices = Vec::from_iter(
        segment.stripes.clone().filter(|index| segment.get_keys(*index).iter().any(is_listed)),
    );
    let data = reader.read_stripes(segment, indices.iter().copied(), &(0..u64::MAX)).await?;
    let stripes = indices.iter().zip(data.chunks(segment.layer.format.get_stripe_size()));
    let shards =
        stripes.flat_map(|(index, data)| segment.layer.get_stripe(*index).encode_shards(data));
    let mut samples = Vec::from_iter(
        shards
            .map(|shard| (Key::new(Kind::CONTENT, &shard), shard))
            .filter(|(key, _)| is_listed(key)),
    );
    samples.sort_unstable_by_key(|(key, _)| *key);
    samples.dedup_by_key(|(key, _)| *key);
    Ok(samples)
}
