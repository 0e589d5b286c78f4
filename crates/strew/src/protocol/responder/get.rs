//! Serves GET: returns as many held values as fit the response, and closer nodes for the others.

use bytes::Bytes;
use foldhash::HashSet;
use strew_wire::{
    Key,
    budget::{MAX_VALUE, RESPONSE_CHUNK},
    message::{Answer, CloserNodes, Found, Get, MAX_VALUES, OFFSET, Value, bits, list},
};

use super::context::{Context, MAX_PIGGYBACK_BYTES, Step};
use crate::protocol::job::{JobResult, SampleJob};

pub(super) struct GetRequest {
    message: Get,
    /// The size of the value of each key that is held.
    sizes: Vec<Option<usize>>,
    closer: CloserNodes,
}

impl GetRequest {
    pub(super) fn new(message: Get) -> Self {
        Self { message, sizes: Vec::new(), closer: CloserNodes::default() }
    }

    pub(super) fn advance(&mut self, context: &Context, job_result: Option<JobResult>) -> Step {
        match job_result {
            Some(JobResult::Sizes(sizes)) => {
                self.sizes = sizes;
                self.sizes.resize(self.message.keys.len(), None);
            }
            Some(JobResult::Values(values)) if values.iter().all(Option::is_some) => {
                let values = list(values.into_iter().map_while(|value| Value::new(value?)));
                let held = bits(self.sizes.iter().map(Option::is_some));
                let found = Found { held, values, closer: std::mem::take(&mut self.closer) };
                return Answer::Found(found).into();
            }
            Some(JobResult::Values(values)) => self.remove_damaged_keys(&values),
            _ => return Step::RunJob(SampleJob::ReadSizes(self.message.keys.to_vec()).into()),
        }
        let Get { among, ref hints, ref keys, .. } = self.message;
        let missing = keys.iter().zip(&self.sizes).filter(|(_, size)| size.is_none());
        let missing = Vec::from_iter(missing.map(|(key, _)| *key));
        self.closer = context.find_closer_nodes(&missing, among, hints, MAX_PIGGYBACK_BYTES);
        Step::RunJob(SampleJob::ReadValues(self.select_keys()).into())
    }

    /// Selects the first held keys whose values fit the response, and at least one.
    fn select_keys(&self) -> Vec<Key> {
        let limit = (self.message.limit as usize).clamp(RESPONSE_CHUNK, MAX_VALUE);
        let record_bytes: usize = self.closer.records.iter().map(|r| OFFSET + r.len()).sum();
        let (mut size, mut keys) = (Found::base(self.sizes.len()) + record_bytes, Vec::new());
        for (key, value_size) in self.iter_held_keys().take(MAX_VALUES) {
            size += OFFSET + value_size;
            if size > limit && !keys.is_empty() {
                break;
            }
            keys.push(key);
        }
        keys
    }

    /// A damaged value is not held, so the response is built again without it.
    fn remove_damaged_keys(&mut self, values: &[Option<Bytes>]) {
        let damaged = self.iter_held_keys().zip(values).filter(|(_, value)| value.is_none());
        let damaged = HashSet::from_iter(damaged.map(|((key, _), _)| key));
        for (key, size) in self.message.keys.iter().zip(&mut self.sizes) {
            size.take_if(|_| damaged.contains(key));
        }
    }

    fn iter_held_keys(&self) -> impl Iterator<Item = (Key, usize)> {
        self.message.keys.iter().zip(&self.sizes).filter_map(|(key, size)| Some((*key, (*size)?)))
    }
}
