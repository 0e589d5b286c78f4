//! Serves KEYS and CONFIRM: renews the offered samples that are held, and requests the others.

use std::time::Duration;

use strew_wire::{
    Key, Refusal,
    message::{Confirm, Keys, Style},
};

use super::{
    context::{Context, Reply, Step},
    styles::{self, KeyStatus},
};
use crate::protocol::job::{Job, JobResult, SampleJob};

pub(super) struct KeysRequest {
    message: Keys,
    statuses: Vec<KeyStatus>,
    /// How long to wait for the samples that are missing, unless that has been done.
    max_delay: Option<Duration>,
}

impl KeysRequest {
    pub(super) fn new(message: Keys) -> Self {
        Self { message, statuses: Vec::new(), max_delay: None }
    }

    pub(super) fn from_confirm(Confirm { max_delay_ms, keys }: Confirm) -> Self {
        let max_delay = Duration::from_millis(max_delay_ms.min(Confirm::MAX_DELAY_MS).into());
        Self { max_delay: Some(max_delay), ..Self::new(keys) }
    }

    pub(super) fn advance(
        &mut self,
        context: &Context,
        job_result: Option<JobResult>,
    ) -> Result<Step, Refusal> {
        let Keys { kind, style, among, lease, ref hints, ref keys } = self.message;
        let offer = context.accept_offer(kind, lease)?;
        if job_result.is_none() {
            let is_owned = context.build_ownership_check(among);
            let get_status =
                |key| if is_owned(key) { KeyStatus::Wanted } else { KeyStatus::Closer };
            self.statuses = keys.iter().map(get_status).collect();
        }
        if let Some(JobResult::Renewed(is_held)) = job_result {
            let wanted = self.statuses.iter_mut().filter(|status| **status == KeyStatus::Wanted);
            wanted
                .zip(is_held)
                .filter(|(_, is_held)| *is_held)
                .for_each(|(status, _)| *status = KeyStatus::Held);
            if let Some(max_delay) = self.max_delay.take()
                && self.statuses.contains(&KeyStatus::Wanted)
            {
                return Ok(Step::RunJob(Job::WaitForSamples(self.list_wanted_keys(), max_delay)));
            }
        } else if style != Style::Enrs {
            // A `Style::Enrs` response cannot report a renewal, so no lease is renewed.
            let keys = self.list_wanted_keys();
            return Ok(Step::RunJob(SampleJob::RenewSamples { offer, keys }.into()));
        }
        let closer =
            context.find_closer_nodes(keys, among, hints, styles::get_record_byte_limit(style));
        let response =
            styles::build_response(style, &self.statuses, offer.lease.as_secs() as u32, closer);
        Ok(Step::Respond(Reply::Encoded(response)))
    }

    fn list_wanted_keys(&self) -> Vec<Key> {
        let keys = self.message.keys.iter().zip(&self.statuses);
        keys.filter_map(|(key, status)| (*status == KeyStatus::Wanted).then_some(*key)).collect()
    }
}
