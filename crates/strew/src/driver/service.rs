//! Serves the link's inbound requests.
//!
//! The link's server task runs each request's jobs and passes their results to the state, so a
//! request causes no switch to the driver task.

use std::sync::Arc;

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use strew_wire::{
    NodeId, Peer, Refusal, Response, Service, budget::RESPONSE_CHUNK, packet::Reason,
};

use super::shared::Shared;
use crate::{
    metrics::Counter,
    protocol::{
        job::JobResult,
        responder::{InboundRequest, Step},
    },
};

impl Service for Shared {
    fn admit(&self, from: &NodeId, bytes: usize) -> Result<(), Refusal> {
        if self.bans.is_banned(from) {
            return Err(Reason::Unsupported.into());
        }
        let result = self.traffic_quotas.lock().admit_request(*from, bytes, self.clock.now());
        result.inspect_err(|_| self.recorder.add_count(Counter::BusyResponses, 1))
    }

    fn may_dial(&self, peer: &Peer) -> bool {
        self.state.lock().view.may_dial(peer)
    }

    fn serve(
        self: Arc<Self>,
        from: NodeId,
        request: Bytes,
    ) -> BoxFuture<'static, Result<Response, Refusal>> {
        async move {
            self.recorder.add_count(Counter::ServedRequests, (!self.config.client_only).into());
            let sender = self.traffic_quotas.lock().identify_sender(from);
            let (mut request, mut job_result) = (InboundRequest::decode(sender, request), None);
            let response = loop {
                match advance_request(&self, &mut request, job_result.take())? {
                    Step::RunJob(job) => job_result = Some(self.run_job(job).await),
                    Step::Respond(reply) => break reply.encode(),
                }
            };
            // A single-packet response is not charged.
            let response_bytes = if response.size() > RESPONSE_CHUNK { response.size() } else { 0 };
            if let bytes @ 1.. = response_bytes + request.count_forwarded_bytes() {
                self.traffic_quotas.lock().charge_bytes(sender, bytes, self.clock.now());
            }
            Ok(response)
        }
        .boxed()
    }
}

fn advance_request(
    shared: &Shared,
    request: &mut InboundRequest,
    job_result: Option<JobResult>,
) -> Result<Step, Refusal> {
    let now = shared.read_time();
    let (step, needs_poll) = shared.state.lock().handle_request(request, job_result, now);
    if needs_poll {
        shared.wake.notify_one();
    }
    step
}
