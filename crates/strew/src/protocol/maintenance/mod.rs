//! The timers and queues of a node's background work.

mod expiry;
mod forwards;
mod introductions;
mod refresh;
mod relay_timer;

pub(super) use expiry::ExpiryTimer;
pub(super) use forwards::Forwards;
pub(super) use introductions::Introductions;
pub(super) use refresh::RefreshTimer;
pub(super) use relay_timer::RelayTimer;
