//! Puts and gets, as a caller runs them: the local work around each operation.

mod calls;
mod coalescing;
mod count;
mod get;
mod keys;
mod local;
mod put;
mod relay;
mod renew;
mod subscribe;

pub(crate) use calls::Calls;
pub(crate) use count::count_replicas;
pub(crate) use get::{get_samples, search_samples};
pub(crate) use put::{PutRequest, put_batch};
pub(crate) use relay::run_relays;
pub(crate) use renew::renew_leases;
pub(crate) use subscribe::{Role, receive_samples};
