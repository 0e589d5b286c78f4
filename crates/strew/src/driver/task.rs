//! The task that passes inputs to the state machine and carries out its outputs.

use std::{future::poll_fn, panic::AssertUnwindSafe, pin::pin, sync::Arc, thread};

use futures::FutureExt;
use tokio::{
    task::{JoinSet, coop, yield_now},
    time::{Instant, sleep_until},
};

use super::{flows::Flows, handle::Handle, shared::Shared};
use crate::{
    events::NodeEvent,
    protocol::{
        job::JobResult,
        output::{JobOwner, Output},
    },
    types::reachability::Reachability,
};

type Jobs = JoinSet<(JobOwner, thread::Result<JobResult>)>;

pub(crate) async fn run_driver(handle: Handle) {
    let (shared, mut flows) = (&handle.shared, Flows::new(handle.link.clone()));
    let (mut jobs, mut timer) = (Jobs::new(), pin!(sleep_until(Instant::now())));
    let (mut events, mut job_results, mut outputs) = (Vec::new(), Vec::new(), Vec::new());
    log_reachability(shared.state.lock().get_reachability());
    loop {
        let now = shared.read_time();
        let timeout = {
            let mut state = shared.state.lock();
            events.drain(..).for_each(|(id, event)| state.handle_query_event(id, event));
            for (owner, result) in job_results.drain(..) {
                match (owner, result) {
                    (owner, Ok(result)) => state.handle_job_result(owner, result, &flows, now),
                    (JobOwner::Operation(id, _), Err(panic)) => {
                        shared.deliver_result(id, Err(panic))
                    }
                    (_, Err(_)) => tracing::error!("a background job has panicked"),
                }
            }
            state.handle_timeout(now);
            state.poll_outputs(&flows, now, &mut outputs);
            outputs.extend(shared.callers.lock().cancelled.drain(..).map(Output::CloseFlow));
            state.poll_timeout(now)
        };
        outputs.drain(..).for_each(|output| apply_output(output, shared, &mut flows, &mut jobs));

        let is_ready = timeout.is_some_and(|timeout| timeout <= now.monotonic);
        // A timer that expires early is harmless, and cheaper than a reset in every iteration.
        if let Some(timeout) = timeout.filter(|_| !is_ready).map(Instant::from_std)
            && (timer.is_elapsed() || timeout < timer.deadline())
        {
            timer.as_mut().reset(timeout);
        }
        // Responses can arrive continuously, so the task must yield to others.
        coop::consume_budget().await;
        tokio::select! {
            biased;
            () = coop::unconstrained(poll_fn(|cx| flows.poll_events(cx, &mut events))) => {}
            Some(joined) = jobs.join_next() => job_results.extend(joined),
            () = shared.wake.notified() => {}
            () = yield_now(), if is_ready => {}
            () = &mut timer, if timeout.is_some() && !is_ready => {}
        }
        job_results.extend(std::iter::from_fn(|| jobs.try_join_next()).flatten());
    }
}

fn apply_output(output: Output, shared: &Arc<Shared>, flows: &mut Flows, jobs: &mut Jobs) {
    match output {
        Output::Transmit(id, transmit) => flows.send_request(id, transmit),
        Output::CloseFlow(id) => flows.close_flow(id),
        Output::RunJob(owner, job) => {
            let shared = shared.clone();
            jobs.spawn(async move {
                (owner, AssertUnwindSafe(shared.run_job(job)).catch_unwind().await)
            });
        }
        Output::Finished(id, operation) => shared.deliver_result(id, Ok(operation)),
        Output::Relay(relay) => _ = shared.relays.send(relay),
        Output::Joined => _ = shared.has_joined.send_replace(true),
        Output::PinsDue => shared.pins_changed.notify_one(),
        Output::Reachability(status) => {
            log_reachability(status);
            shared.events.send_event(NodeEvent::ReachabilityChanged(status));
        }
    }
}

fn log_reachability(status: Reachability) {
    match status {
        Reachability::Checking | Reachability::ClientOnly | Reachability::Assumed(_) => {}
        Reachability::Reachable(_) => tracing::info!(target: "strew::reachability", "{status}"),
        _ => tracing::warn!(target: "strew::reachability", "{status}"),
    }
}
