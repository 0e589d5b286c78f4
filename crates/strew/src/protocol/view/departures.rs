//! Tells the peers that have left the network from those that a partition hides.
//!
//! Both keep failing. But in a network with churn new peers replace them, and behind a partition
//! few do.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::contact::{Contact, PeerStatus};

/// A peer that first failed less than this long ago may be restarting or in a short outage.
pub(crate) const MAX_OUTAGE: Duration = Duration::from_secs(90);

/// The number of new peers that must have responded since a departed peer first failed.
const MIN_ARRIVALS: usize = 8;

/// The times at which the latest [`MIN_ARRIVALS`] peers first responded, oldest first.
#[derive(Default)]
pub(super) struct Arrivals(VecDeque<Instant>);

impl Arrivals {
    pub(super) fn record_arrival(&mut self, now: Instant) {
        if self.0.len() == MIN_ARRIVALS {
            self.0.pop_front();
        }
        self.0.push_back(now);
    }

    /// Whether `contact` has kept failing for [`MAX_OUTAGE`] while new peers have arrived.
    pub(super) fn has_replaced(&self, contact: &Contact) -> bool {
        contact.status == PeerStatus::Dead
            && self.0.len() == MIN_ARRIVALS
            && contact
                .first_failure
                .is_some_and(|first| contact.since >= first + MAX_OUTAGE && self.0[0] > first)
    }
}
