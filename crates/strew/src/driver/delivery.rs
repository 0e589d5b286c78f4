//! Sends samples to a subscriber.

use std::time::SystemTime;

use bytes::Bytes;
use parking_lot::Mutex;
use strew_wire::{
    Key, Link,
    budget::MAX_VALUE,
    message::{Deliver, Request, Value, list},
};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::{
    protocol::{quota::TrafficQuotas, subscriptions::Delivery},
    store::interface::SampleStore,
};

/// The limit on the bytes of the values that are being delivered.
pub(super) const MAX_DELIVERY_BYTES: usize = 32 << 20;

pub(super) struct Deliverer<'a> {
    pub(super) link: Link,
    pub(super) store: &'a dyn SampleStore,
    pub(super) quotas: &'a Mutex<TrafficQuotas>,
    /// One permit per byte.
    pub(super) buffer: &'a Semaphore,
    pub(super) now: SystemTime,
}

impl Deliverer<'_> {
    /// A value that exceeds a limit or the subscriber's budget is only announced.
    pub(super) async fn send_delivery(&self, delivery: Delivery) {
        let (values, _permit) = self.read_values(&delivery).await.unzip();
        let Delivery { subscriber, pushed, announced, has_priority, .. } = delivery;
        let has_priority = has_priority && !pushed.is_empty();
        let (keys, values) =
            (list(pushed.into_iter().chain(announced)), values.unwrap_or_default());
        let request = if !keys.is_empty() {
            Request::Deliver(Deliver { keys, values: list(values) }).encode().into()
        } else if self.link.record_inbound_session(&subscriber) {
            return;
        } else {
            Bytes::new()
        };
        let mut flow = self.link.open_flow().with_parity();
        flow.send((), &subscriber, request, 0);
        if has_priority {
            flow.prioritize_peer(subscriber.id());
        }
        // The subscriber requests what it lacks.
        _ = flow.wait_for_response().await;
    }

    /// Reads the values of the first pushed keys that fit one message.
    async fn read_values(&self, delivery: &Delivery) -> Option<(Vec<Value>, SemaphorePermit<'_>)> {
        delivery.pushed.first()?;
        if let Some(value) = &delivery.relayed_value {
            return Some((
                vec![Value::new(value.clone())?],
                self.reserve_bytes(delivery, value.len())?,
            ));
        }
        let sizes = self.store.sizes(&delivery.pushed, self.now).await.ok()?;
        let (mut keys, mut byte_count) = (Vec::<Key>::new(), 0);
        for (key, size) in delivery.pushed.iter().zip(sizes) {
            let Some(size) = size.filter(|size| byte_count + size <= MAX_VALUE) else { break };
            keys.push(*key);
            byte_count += size;
        }
        let permit = self.reserve_bytes(delivery, byte_count)?;
        let values = self.store.get(&keys, self.now).await.ok()?;
        Some((values.into_iter().map_while(|value| Value::new(value?)).collect(), permit))
    }

    fn reserve_bytes(&self, delivery: &Delivery, byte_count: usize) -> Option<SemaphorePermit<'_>> {
        let permit = self.buffer.try_acquire_many(byte_count as u32).ok()?;
        self.quotas.lock().admit_request(delivery.sender.id, byte_count, self.now).ok()?;
        Some(permit)
    }
}
