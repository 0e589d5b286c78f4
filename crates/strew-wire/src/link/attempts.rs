//! The requests that are pending in the transport.
//!
//! discv5 can leave a request pending indefinitely, so the link applies `REQUEST_TIMEOUT` to each.
//! It rarely expires, so all requests share one timer.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};

use super::scheduler::SentPacket;
use crate::TransportError;

/// Covers the two steps of a handshake, each of which has a 1 s timeout in discv5.
const REQUEST_TIMEOUT: Duration = Duration::from_millis(2500);

type Response = Result<Vec<u8>, TransportError>;

#[derive(Default)]
pub(super) struct Attempts {
    pending: FuturesUnordered<Attempt>,
    /// A lower bound on the deadlines of the `pending` requests.
    next_deadline: Option<Instant>,
}

struct Attempt(SentPacket, BoxFuture<'static, Response>);

impl Future for Attempt {
    type Output = (SentPacket, Response);

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.1.poll_unpin(cx).map(|response| (self.0, response))
    }
}

impl Attempts {
    pub(super) fn push(&mut self, sent_packet: SentPacket, response: BoxFuture<'static, Response>) {
        self.next_deadline.get_or_insert(sent_packet.sent_at + REQUEST_TIMEOUT);
        self.pending.push(Attempt(sent_packet, response));
    }

    /// Waits for the next request to complete. Returns `None` if none is pending.
    pub(super) async fn next_result(&mut self) -> Option<(SentPacket, Response)> {
        self.pending.next().await
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.next_deadline
    }

    /// Removes the expired requests and appends a timeout error for each to `results`.
    pub(super) fn handle_timeout(
        &mut self,
        now: Instant,
        results: &mut Vec<(SentPacket, Response)>,
    ) {
        if self.next_deadline.take_if(|next_deadline| *next_deadline <= now).is_none() {
            return;
        }
        for attempt in std::mem::take(&mut self.pending) {
            let deadline = attempt.0.sent_at + REQUEST_TIMEOUT;
            if deadline <= now {
                results.push((attempt.0, Err(TransportError::Timeout)));
            } else {
                self.next_deadline = self.next_deadline.into_iter().chain([deadline]).min();
                self.pending.push(attempt);
            }
        }
    }
}
