//! Passes delivered samples to the local callers that wait for them.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use strew_wire::{Key, NodeId};
use tokio::sync::mpsc;

/// The unread arrivals per key. The others are dropped.
const ARRIVALS_PER_KEY: usize = 8;

/// A peer's claim to hold a sample, with its unverified value if the peer has sent it.
pub(crate) struct Arrival {
    /// `None` if this node has stored the sample itself.
    pub(crate) sender: Option<NodeId>,
    pub(crate) key: Key,
    pub(crate) value: Option<Bytes>,
}

#[derive(Clone, Default)]
pub(crate) struct Inboxes(Arc<Mutex<HashMap<Key, Vec<mpsc::Sender<Arrival>>>>>);

/// Receives the arrivals of some keys until it is dropped.
pub(crate) struct Inbox {
    pub(crate) arrivals: mpsc::Receiver<Arrival>,
    keys: Vec<Key>,
    inboxes: Inboxes,
}

impl Inboxes {
    pub(crate) fn open_inbox(&self, keys: &[Key]) -> Inbox {
        let (sender, arrivals) = mpsc::channel(1 + ARRIVALS_PER_KEY * keys.len());
        let mut senders = self.0.lock();
        keys.iter().for_each(|key| senders.entry(*key).or_default().push(sender.clone()));
        Inbox { arrivals, keys: keys.to_vec(), inboxes: self.clone() }
    }

    pub(super) fn report_stored(&self, keys: &[Key]) {
        self.dispatch_arrivals(None, keys, std::iter::empty());
    }

    /// `values` are those of the first `keys`.
    pub(super) fn dispatch_arrivals(
        &self,
        sender: Option<NodeId>,
        keys: &[Key],
        mut values: impl Iterator<Item = Bytes>,
    ) {
        let inboxes = self.0.lock();
        for &key in keys.iter().take_while(|_| !inboxes.is_empty()) {
            let value = values.next();
            for inbox in inboxes.get(&key).into_iter().flatten() {
                _ = inbox.try_send(Arrival { sender, key, value: value.clone() });
            }
        }
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        self.arrivals.close();
        let mut inboxes = self.inboxes.0.lock();
        for key in &self.keys {
            let mut senders = inboxes.remove(key).unwrap_or_default();
            senders.retain(|sender| !sender.is_closed());
            inboxes.extend((!senders.is_empty()).then_some((*key, senders)));
        }
    }
}
