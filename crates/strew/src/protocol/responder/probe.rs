//! Serves PROBE: reports the sender's source address, and dials the address that it names.

use std::{net::SocketAddr, time::Duration};

use strew_wire::{
    AddressScope, Refusal,
    message::{Answer, Probe, Probed, Request},
    rate::Rate,
};

use super::context::{Context, Step};
use crate::protocol::job::{JobResult, PeerJob};

/// The tests that a node runs for all peers, and for one. Each holds a socket for up to 1.2 s.
const TOTAL_RATE: Rate = Rate { per_second: 64.0, burst: 128 };
const SENDER_RATE: Rate = Rate { per_second: 1.0, burst: 8 };

const RETRY_DELAY: Duration = Duration::from_millis(500);

pub(super) fn serve_probe(
    context: &mut Context,
    probe: Probe,
    job_result: Option<JobResult>,
) -> Result<Step, Refusal> {
    let is_reached = match (job_result, probe.address.map(SocketAddr::from)) {
        (Some(JobResult::Reached(is_reached)), _) => is_reached,
        (Some(JobResult::Response(response)), Some(address)) => {
            match response.ok().and_then(|response| Answer::decode(&response)) {
                Some(Answer::Probed(Probed { is_reached: Some(is_reached), .. })) => {
                    Some(is_reached)
                }
                _ => return Ok(Step::RunJob(PeerJob::ProbeAddress(probe.node, address).into())),
            }
        }
        (Some(_), _) | (None, None) => None,
        (None, Some(address))
            if AddressScope::of_socket(address) < context.view.get_min_scope() =>
        {
            Some(false)
        }
        (None, Some(address)) => {
            charge_probe(context)?;
            let dialer = probe.dialer.and_then(|id| context.view.get(&id));
            let job = match dialer.filter(|c| c.is_alive() && c.id != *context.view.get_local_id())
            {
                Some(dialer) => {
                    let request = Request::Probe(Probe { dialer: None, ..probe });
                    PeerJob::SendRequest(dialer.peer.clone(), Some(request))
                }
                None => PeerJob::ProbeAddress(probe.node, address),
            };
            return Ok(Step::RunJob(job.into()));
        }
    };
    Ok(Answer::Probed(Probed { source: context.sender.source.map(Into::into), is_reached }).into())
}

fn charge_probe(context: &mut Context) -> Result<(), Refusal> {
    let (state, now) = (&mut *context.state, context.now.wall);
    let sender = state.sender_probes.of(context.sender.id);
    let buckets = [(sender, SENDER_RATE), (&mut state.total_probes, TOTAL_RATE)];
    if buckets.iter().any(|(bucket, rate)| bucket.available(*rate, now) == 0) {
        return Err(Refusal::busy(RETRY_DELAY));
    }
    buckets.into_iter().for_each(|(bucket, rate)| bucket.take(1, rate, now));
    Ok(())
}
