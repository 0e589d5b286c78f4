//! Keys, times and tables for the tests.

use std::time::{Duration, SystemTime};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use strew_wire::{Key, NodeId};

pub(crate) const MINUTE: u64 = 60;
pub(crate) const HOUR: u64 = 3600;

pub(crate) fn to_time(second: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000 + second)
}

pub(crate) fn to_elapsed_seconds(time: SystemTime) -> u64 {
    time.duration_since(to_time(0)).unwrap().as_secs()
}

pub(crate) fn create_rng() -> StdRng {
    StdRng::seed_from_u64(1)
}

pub(crate) fn generate_keys(count: usize) -> Vec<Key> {
    let mut rng = StdRng::seed_from_u64(2);
    (0..count).map(|_| Key(rng.random())).collect()
}

pub(crate) fn generate_ids(count: usize) -> Vec<NodeId> {
    let mut rng = StdRng::seed_from_u64(3);
    (0..count).map(|_| NodeId(rng.random())).collect()
}

pub(crate) fn select_closest<T: Clone>(
    key: &Key,
    candidates: &[T],
    count: usize,
    get_id: impl Fn(&T) -> &NodeId,
) -> Vec<T> {
    let get_prefix = |bytes: &[u8; 32]| u128::from_be_bytes(bytes.as_chunks().0[0]);
    let mut candidates: Vec<_> = candidates
        .iter()
        .map(|candidate| (get_prefix(&key.0) ^ get_prefix(&get_id(candidate).0), candidate))
        .collect();
    if candidates.len() > count {
        candidates.select_nth_unstable_by_key(count, |(distance, _)| *distance);
    }
    candidates.into_iter().take(count).map(|(_, candidate)| candidate.clone()).collect()
}
