//! Dispatches an inbound request by its type.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use strew_republish::{PendingProof, ServeStep};
use strew_wire::{
    Peer, Refusal,
    message::{
        Answer, Count, Deliver, Find, Leases, Probe, Request, bits, list, provider::GetProviders,
    },
    packet::Reason,
};

use super::{
    closer::{CloserQuery, build_closer_nodes},
    context::{Context, Step},
    get::GetRequest,
    keys::KeysRequest,
    probe::serve_probe,
    samples::SamplesRequest,
    subscribe::SubscribeRequest,
};
use crate::protocol::{
    job::{Job, JobResult, PeerJob, SampleJob},
    quota::Sender,
    view::{Contact, PeerStatus},
};

/// How often a request to store samples checks whether the test of the node's address has ended.
const ADDRESS_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// A request that is being served.
pub(crate) struct InboundRequest {
    pub(crate) sender: Sender,
    state: State,
}

enum State {
    Keys(KeysRequest),
    Samples(SamplesRequest),
    Get(GetRequest),
    Find(Find),
    Probe(Probe),
    Count(Count),
    Subscribe(SubscribeRequest),
    /// `None` once it has been passed on.
    Deliver(Option<Deliver>),
    /// A provider request, which its handler charges for before it is decoded.
    Provider(Bytes, Option<PendingProof>),
    Refused(Refusal),
}

impl InboundRequest {
    /// Decoding copies values, so it is separate from the handling of the request.
    pub(crate) fn decode(sender: Sender, request: Bytes) -> Self {
        if Request::is_provider_request(&request) {
            return Self { sender, state: State::Provider(request, None) };
        }
        let state = match Request::decode(&request) {
            Ok(Request::Keys(keys)) => State::Keys(KeysRequest::new(keys)),
            Ok(Request::Confirm(confirm)) => State::Keys(KeysRequest::from_confirm(confirm)),
            Ok(Request::Samples(samples)) => State::Samples(SamplesRequest::new(samples)),
            Ok(Request::Replicate(replicate)) => SamplesRequest::from_replicate(replicate)
                .map_or(State::Refused(Reason::Invalid.into()), State::Samples),
            Ok(Request::Place(place)) => SamplesRequest::from_place(place)
                .map_or(State::Refused(Reason::Invalid.into()), State::Samples),
            Ok(Request::Count(count)) => State::Count(count),
            Ok(Request::Subscribe(subscribe)) => State::Subscribe(SubscribeRequest::new(subscribe)),
            Ok(Request::Deliver(deliver)) => State::Deliver(Some(deliver)),
            Ok(Request::Get(get)) => State::Get(GetRequest::new(get)),
            Ok(Request::Find(find)) => State::Find(find),
            Ok(Request::Probe(probe)) => State::Probe(probe),
            Ok(_) => State::Refused(Reason::Unsupported.into()),
            Err(refusal) => State::Refused(refusal),
        };
        Self { sender, state }
    }

    /// The bytes that this node sends to other peers on behalf of the request.
    pub(crate) fn count_forwarded_bytes(&self) -> usize {
        if let State::Samples(request) = &self.state { request.forwarded_bytes } else { 0 }
    }

    /// Returns the next step. `job_result` is that of the previous step, or `None` at the start.
    pub(crate) fn advance(
        &mut self,
        context: &mut Context,
        job_result: Option<JobResult>,
    ) -> Result<Step, Refusal> {
        let job_result = job_result.filter(|result| !matches!(result, JobResult::Slept));
        let stores_samples = matches!(self.state, State::Keys(_) | State::Samples(_));
        match &job_result {
            // A client can be a subscriber.
            None if matches!(self.state, State::Deliver(_)) => {}
            None if !context.view.is_participant() => return Err(Reason::Unsupported.into()),
            None if stores_samples && context.is_testing_address => {
                return Ok(Step::RunJob(PeerJob::Sleep(ADDRESS_POLL_INTERVAL).into()));
            }
            None => context.view.on_request(&self.sender.id, context.now.monotonic),
            Some(JobResult::StoreFailure(error)) => return Err(context.convert_store_error(error)),
            Some(_) => {}
        }
        match &mut self.state {
            State::Keys(request) => request.advance(context, job_result),
            State::Samples(request) => request.advance(context, job_result),
            State::Get(request) => Ok(request.advance(context, job_result)),
            State::Count(count) => Ok(serve_count(context, count, job_result)),
            State::Subscribe(request) => Ok(request.advance(context, job_result)),
            State::Deliver(deliver) => Ok(match deliver.take() {
                Some(deliver) => Step::RunJob(Job::ReceiveDelivery(self.sender.id, deliver)),
                None => Answer::Accepted(bits(std::iter::empty())).into(),
            }),
            State::Find(find) => Ok(serve_find(context, find)),
            State::Probe(probe) => serve_probe(context, *probe, job_result),
            State::Provider(request, proof) => {
                serve_provider_request(context, request, proof, job_result)
            }
            State::Refused(refusal) => Err(*refusal),
        }
    }
}

/// Queues the sender's record for verification, and responds with the closest nodes.
fn serve_find(context: &mut Context, find: &Find) -> Step {
    if let Some(peer) =
        Peer::parse(&find.record).ok().filter(|peer| *peer.id() == context.sender.id)
    {
        if context.view.may_dial(&peer) {
            context.view.add_reported_peer(peer.clone(), &peer, context.now.monotonic);
        }
        if let Some(Contact { peer, status: PeerStatus::Unverified, .. }) =
            context.view.get(peer.id())
        {
            context.introductions.enqueue_peer(peer);
        }
    }
    let closer = context.find_closer_nodes(&find.keys, find.among, &find.hints, usize::MAX);
    Answer::CloserNodes(closer).into()
}

fn serve_count(context: &Context, count: &Count, job_result: Option<JobResult>) -> Step {
    let Some(JobResult::Leases(leases)) = job_result else {
        return Step::RunJob(SampleJob::ReadLeases(count.keys.to_vec()).into());
    };
    let convert_lease = |until: SystemTime| match until.duration_since(context.now.wall) {
        Ok(remaining) => remaining.as_secs().clamp(1, (Leases::UNKNOWN - 1).into()) as u32,
        Err(_) => Leases::UNKNOWN,
    };
    let seconds =
        list(leases.into_iter().take(count.keys.len()).map(|lease| lease.map_or(0, convert_lease)));
    let closer = context.find_closer_nodes(&count.keys, count.among, &count.hints, usize::MAX);
    Answer::Leases(Leases { seconds, closer }).into()
}

fn serve_provider_request(
    context: &mut Context,
    request: &[u8],
    pending_proof: &mut Option<PendingProof>,
    job_result: Option<JobResult>,
) -> Result<Step, Refusal> {
    let (from, view, now) = (&context.sender.id, &*context.view, context.now.wall);
    if let (Some(proof), Some(JobResult::Response(response))) = (pending_proof.take(), job_result) {
        let answer = context.republish.handle_grant_response(proof, response, now)?;
        return Ok(answer.into());
    }
    let may_dial = |holder: &Peer| view.may_dial(holder);
    let find_closer_nodes = |&GetProviders { among, ref hints, ref keys }: &GetProviders| {
        build_closer_nodes(
            view,
            &CloserQuery { from, keys, among, hints, max_record_bytes: usize::MAX },
        )
    };
    Ok(match context.republish.handle_request(from, request, may_dial, find_closer_nodes, now)? {
        ServeStep::Respond(answer) => answer.into(),
        ServeStep::SendGrant(grant, proof) => {
            let holder = pending_proof.insert(proof).holder.clone();
            Step::RunJob(PeerJob::SendRequest(holder, Some(grant)).into())
        }
    })
}
