//! The events that a node reports to its host.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::SystemTime,
};

use futures::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use parking_lot::Mutex;
use strew_wire::{Key, Kind, NodeId};
use tokio::sync::broadcast::{self, error::RecvError};

use crate::types::reachability::Reachability;

/// Together these limit the unread events to 8 MiB of keys.
const MAX_QUEUED_EVENTS: usize = 1024;
const MAX_KEYS_PER_EVENT: usize = 256;

/// An event of [`Node::subscribe_events`](crate::Node::subscribe_events).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NodeEvent {
    /// Verified samples have been written to this node's store.
    #[non_exhaustive]
    Stored {
        /// The id that the request claims: the originator's, or that of a holder that forwards or repairs.
        sender: NodeId,
        /// Their kind.
        kind: Kind,
        /// Their keys.
        keys: Arc<[Key]>,
        /// The end of the lease that was granted.
        until: SystemTime,
    },
    /// Samples have been removed from the store, because their leases have ended.
    #[non_exhaustive]
    Expired {
        /// Their keys.
        keys: Arc<[Key]>,
    },
    /// A peer has sent invalid samples, in a put or in response to a get. A get of a sample whose
    /// kind this node has no validator for also causes this.
    #[non_exhaustive]
    InvalidSamples {
        /// The id of the peer.
        peer: NodeId,
        /// Whether the samples were a response. discv5 does not verify the id in a request, so anyone
        /// can send one in the name of an honest peer.
        is_authenticated: bool,
        /// The kind that the samples were to have.
        kind: Kind,
        /// The number of invalid samples.
        count: usize,
    },
    /// The result of [`Node::get_reachability`](crate::Node::get_reachability) has changed.
    ReachabilityChanged(Reachability),
    /// More than 1,024 events were unread, so this many of the oldest were dropped.
    Lagged(u64),
}

/// A [`Stream`] of a node's events. It ends when the node is shut down or dropped.
#[must_use]
pub struct EventStream(BoxStream<'static, NodeEvent>);

impl EventStream {
    /// Returns the next event. It is cancel safe.
    pub async fn recv(&mut self) -> Option<NodeEvent> {
        self.next().await
    }
}

impl Stream for EventStream {
    type Item = NodeEvent;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<NodeEvent>> {
        self.0.poll_next_unpin(cx)
    }
}

impl fmt::Debug for EventStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EventStream").finish_non_exhaustive()
    }
}

#[derive(Default)]
pub(crate) struct EventBus(Mutex<Channel>);

#[derive(Default)]
enum Channel {
    /// The buffer is allocated for the first subscriber.
    #[default]
    Unused,
    Open(broadcast::Sender<NodeEvent>),
    Closed,
}

impl EventBus {
    pub(crate) fn create_stream(&self) -> EventStream {
        let mut channel = self.0.lock();
        if let Channel::Unused = *channel {
            *channel = Channel::Open(broadcast::Sender::new(MAX_QUEUED_EVENTS));
        }
        let Channel::Open(sender) = &*channel else { return EventStream(stream::empty().boxed()) };
        let events = stream::unfold(sender.subscribe(), |mut receiver| async {
            match receiver.recv().await {
                Ok(event) => Some((event, receiver)),
                Err(RecvError::Lagged(count)) => Some((NodeEvent::Lagged(count), receiver)),
                Err(RecvError::Closed) => None,
            }
        });
        EventStream(events.fuse().boxed())
    }

    pub(crate) fn close(&self) {
        *self.0.lock() = Channel::Closed;
    }

    pub(crate) fn has_subscribers(&self) -> bool {
        matches!(&*self.0.lock(), Channel::Open(sender) if sender.receiver_count() > 0)
    }

    pub(crate) fn send_event(&self, event: NodeEvent) {
        if let Channel::Open(sender) = &*self.0.lock() {
            // The send fails if every stream has been dropped.
            _ = sender.send(event);
        }
    }

    /// Sends as many events as `keys` need.
    pub(crate) fn send_keys(&self, keys: &[Key], build_event: impl Fn(Arc<[Key]>) -> NodeEvent) {
        if self.has_subscribers() {
            keys.chunks(MAX_KEYS_PER_EVENT)
                .for_each(|keys| self.send_event(build_event(keys.into())));
        }
    }

    /// Reports the sender of each invalid sample, with one event for each run of the same sender.
    pub(crate) fn send_invalid_samples(
        &self,
        kind: Kind,
        senders: impl Iterator<Item = NodeId>,
        is_authenticated: bool,
    ) {
        for run in Vec::from_iter(senders).chunk_by(NodeId::eq) {
            self.send_event(NodeEvent::InvalidSamples {
                peer: run[0],
                is_authenticated,
                kind,
                count: run.len(),
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn slow_subscriber_gets_lag_count_and_newest_events() {
        let bus = EventBus::default();
        let stream = bus.create_stream();
        let keys = vec![Key([0; 32]); (MAX_QUEUED_EVENTS + 2) * MAX_KEYS_PER_EVENT + 1];
        bus.send_keys(&keys, |keys| NodeEvent::Expired { keys });
        bus.close();
        let events: Vec<_> = stream.collect().now_or_never().unwrap();
        assert_eq!((events.len(), &events[0]), (MAX_QUEUED_EVENTS + 1, &NodeEvent::Lagged(3)));
        assert_eq!(events[MAX_QUEUED_EVENTS], NodeEvent::Expired { keys: keys[..1].into() });
        assert_eq!(bus.create_stream().recv().now_or_never(), Some(None));
    }
}
