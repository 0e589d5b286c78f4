//! Subscribes to samples for other nodes, and passes them on.

use std::collections::BTreeSet;

use futures::{StreamExt, stream};
use strew_wire::clock;
use tokio::sync::mpsc;

use super::subscribe::{Role, receive_samples};
use crate::{driver::Handle, protocol::subscriptions::Relay, types::get::GetOptions};

pub(crate) async fn run_relays(handle: Handle, mut relays: mpsc::UnboundedReceiver<Relay>) {
    let relays = stream::poll_fn(|cx| relays.poll_recv(cx));
    relays.for_each_concurrent(None, |relay| relay_samples(&handle, relay)).await;
}

async fn relay_samples(handle: &Handle, Relay { kind, keys, until }: Relay) {
    let options = GetOptions { kind, wait: until - clock::now(), ..GetOptions::default() };
    let mut missing = BTreeSet::from_iter(keys.iter().copied());
    let pass_on = |(key, value)| {
        missing.remove(&key);
        handle.update_state(|state| {
            state.subscriptions.end_relay(kind, key, Some(value), clock::now())
        });
    };
    let result = receive_samples(handle, Role::Relay, keys, &options, pass_on).await;
    handle.update_state(|state| {
        for key in missing {
            state.subscriptions.end_relay(kind, key, None, clock::now());
            // A later subscriber may wait for longer.
            if result.is_ok() {
                state.subscriptions.queue_relay(kind, key, clock::now());
            }
        }
    });
}
