//! Traffic and storage quotas per sender and per address.

mod sender;
mod storage;
#[cfg(test)]
mod tests;
mod traffic;

pub(crate) use sender::Sender;
pub(crate) use storage::{StorageClaim, StorageQuotas};
pub(crate) use traffic::TrafficQuotas;
