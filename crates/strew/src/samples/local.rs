//! Reading verified values from the node's own store.

use std::sync::Arc;

use bytes::Bytes;
use strew_wire::Key;

use crate::{
    driver::Handle,
    types::get::GetError,
    validator::{Validator, Validity, verify_values},
};

/// The number of values per validator call. A validator may limit the pending values per sender.
const VERIFY_BATCH_SIZE: usize = 256;

/// What the local store has for one key.
#[derive(Clone)]
pub(super) enum LocalValue {
    Valid(Bytes),
    Absent,
    /// The store has an entry whose value is unreadable or invalid.
    Damaged,
    /// The validator cannot verify the value now.
    Unverified,
}

pub(super) async fn read_local_values(
    handle: &Handle,
    keys: &[Key],
    validator: &Arc<dyn Validator>,
    max_bytes: usize,
) -> Result<Vec<LocalValue>, GetError> {
    let (store, now) = (&handle.get_config().store, handle.get_clock().now());
    let sizes = store.sizes(keys, now).await?;
    if sizes.iter().flatten().sum::<usize>() > max_bytes {
        return Err(GetError::TooLarge(max_bytes));
    }
    let stored = (0..keys.len()).zip(sizes).filter_map(|(index, size)| size.map(|_| index));
    let stored = Vec::from_iter(stored);
    let mut results = vec![LocalValue::Absent; keys.len()];
    stored.iter().for_each(|index| results[*index] = LocalValue::Damaged);

    let values = store.get(&Vec::from_iter(stored.iter().map(|i| keys[*i])), now).await?;
    let has_key = |(index, value): (usize, Option<Bytes>)| {
        Some((index, value.filter(|value| validator.key(value) == Some(keys[index]))?))
    };
    let (indices, values): (Vec<_>, Vec<_>) =
        stored.into_iter().zip(values).filter_map(has_key).unzip();
    let local_id = *handle.lock_state().view.get_local_id();
    let batches = indices.chunks(VERIFY_BATCH_SIZE).zip(values.chunks(VERIFY_BATCH_SIZE));
    for (indices, values) in Vec::from_iter(batches) {
        let verdicts = verify_values(Some(validator), values, &vec![local_id; values.len()]).await;
        for ((index, value), validity) in indices.iter().zip(values).zip(verdicts) {
            results[*index] = match validity {
                Validity::Valid => LocalValue::Valid(value.clone()),
                Validity::Invalid => LocalValue::Damaged,
                Validity::Unknown => LocalValue::Unverified,
            };
        }
    }
    Ok(results)
}
