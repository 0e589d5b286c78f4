//! Connects the state machine to the link, the clock, the store and the callers.
//!
//! The locks are taken in this order, and none is held across an `await`: the link's reassembly
//! table, the traffic quotas, the state, the waiting callers, the link's scheduler.

mod bans;
mod delivery;
mod flows;
mod handle;
mod inbox;
mod peer_jobs;
mod sample_jobs;
mod service;
mod shared;
mod startup;
mod task;

pub(crate) use handle::{Handle, WeakHandle};
pub(crate) use inbox::Arrival;
#[cfg(test)]
pub(crate) use sample_jobs::run_sample_job;
pub(crate) use sample_jobs::verify_fetched_samples;
pub(crate) use startup::ApplyUpdates;
pub(crate) use task::run_driver;
