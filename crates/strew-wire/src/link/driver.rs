//! The task that connects the scheduler to the transport and the clock.

use std::sync::Arc;

use futures::FutureExt;
use tokio::{
    task::coop::unconstrained,
    time::{Instant, sleep_until},
};

use super::{Shared, attempts::Attempts, scheduler::Transmit};
use crate::{Protocol, budget};

/// The maximum number of results that are processed between two send phases.
const RESULT_BATCH_SIZE: usize = 64;

pub(super) async fn run_driver(shared: Arc<Shared>) {
    let mut attempts = Attempts::default();
    let (mut transmits, mut results, mut replies) = (Vec::new(), Vec::new(), Vec::new());
    let mut timer = std::pin::pin!(sleep_until(Instant::now()));
    loop {
        let now = Instant::now().into_std();
        let deadline = {
            let mut state = shared.state.lock();
            // While results are still queued, a timer would misreport their packets as lost.
            let is_drained = results.len() < RESULT_BATCH_SIZE;
            if is_drained {
                attempts.handle_timeout(now, &mut results);
            }
            for (sent_packet, result) in results.drain(..) {
                state.scheduler.handle_result(sent_packet, result, now);
            }
            if is_drained {
                state.scheduler.handle_timeout(now);
            }
            // The host may change its ENR at any time.
            let mut handshake_limit = None;
            let get_handshake_limit = || {
                let get_enr_len = || shared.dialer.transport.local().record().len();
                *handshake_limit
                    .get_or_insert_with(|| budget::compute_handshake_body_limit(get_enr_len()))
            };
            state.scheduler.poll_transmit(now, get_handshake_limit, &mut transmits);
            state.dispatch_events();
            if shared.is_throttled {
                transmits
                    .iter()
                    .for_each(|t| state.throttle.charge_bytes(t.sent_packet.bytes, now));
                replies.extend(std::iter::from_fn(|| state.throttle.poll_reply(now)));
            }
            state.scheduler.poll_timeout().into_iter().chain(state.throttle.poll_timeout()).min()
        };
        replies.drain(..).for_each(|(respond, body)| respond(body));
        for Transmit { sent_packet, to, prefers_fallback, body } in transmits.drain(..) {
            let response =
                shared.dialer.send_request(&to, prefers_fallback, Protocol::Frames, body);
            attempts.push(sent_packet, response);
        }
        let deadline =
            deadline.into_iter().chain(attempts.poll_timeout()).min().map(Instant::from_std);
        if let Some(deadline) = deadline.filter(|deadline| *deadline != timer.deadline()) {
            timer.as_mut().reset(deadline);
        }
        // Once tokio's cooperative budget is exhausted, thousands of attempts would be polled
        // without progress. So they are polled unconstrained, and the loop consumes budget once per
        // iteration.
        tokio::task::consume_budget().await;
        tokio::select! {
            biased;
            Some(result) = unconstrained(attempts.next_result()) => results.push(result),
            () = shared.wake.notified() => {}
            () = &mut timer, if deadline.is_some() => {}
        }
        while results.len() < RESULT_BATCH_SIZE
            && let Some(Some(result)) = unconstrained(attempts.next_result()).now_or_never()
        {
            results.push(result);
        }
    }
}
