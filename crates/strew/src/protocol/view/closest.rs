//! Iterates over a list that is sorted by id, in order of XOR distance to a key.
//!
//! The ids with the longest common prefix are adjacent to the key's insertion point, so iteration
//! proceeds outwards from there, one run of equal prefix length at a time. A run is split at the
//! first bit in which its first and last id differ. Every id in the half that matches the key at
//! that bit is closer than every id in the other half.

use smallvec::SmallVec;
use strew_wire::Key;

use super::contact::Contact;

pub(crate) struct Closest<'a> {
    key: Key,
    /// The contacts not yet visited on each side of the key.
    below: &'a [Contact],
    above: &'a [Contact],
    /// A stack of the farther halves of split runs, with the nearest on top.
    pending_halves: SmallVec<&'a [Contact], 8>,
}

impl<'a> Closest<'a> {
    pub(super) fn new(key: Key, sorted: &'a [Contact]) -> Self {
        let is_below = |contact: &Contact| contact.id.key() < key;
        let (below, above) = sorted.split_at(sorted.partition_point(is_below));
        Self { key, below, above, pending_halves: SmallVec::new() }
    }

    /// Takes the run with the longest common prefix. Its ids all differ from the key at the next
    /// bit, so they are on one side of it.
    fn next_run(&mut self) -> Option<&'a [Contact]> {
        let shared = |contact: &Contact| self.key.shared_bits(&contact.id);
        let (below, above) = (self.below.last().map(shared), self.above.first().map(shared));
        let bits = below.max(above)?;
        if below > above {
            let len = count_matching_prefix(self.below.len(), |i| {
                shared(&self.below[self.below.len() - 1 - i]) == bits
            });
            self.below.split_off(self.below.len() - len..)
        } else {
            let len = count_matching_prefix(self.above.len(), |i| shared(&self.above[i]) == bits);
            self.above.split_off(..len)
        }
    }
}

/// Counts the leading indices below `len` that satisfy `predicate`, by exponential search.
/// `predicate(0)` must be true.
fn count_matching_prefix(len: usize, predicate: impl Fn(usize) -> bool) -> usize {
    let (mut count, mut step) = (1, 1);
    while step > 0 {
        if count + step <= len && predicate(count + step - 1) {
            (count, step) = (count + step, 2 * step);
        } else {
            step /= 2;
        }
    }
    count
}

impl<'a> Iterator for Closest<'a> {
    type Item = &'a Contact;

    fn next(&mut self) -> Option<&'a Contact> {
        let mut run = self.pending_halves.pop().or_else(|| self.next_run())?;
        while let [first, .., last] = run {
            // Ids are unique, so they differ within their 256 bits.
            let bit = first.id.key().shared_bits(&last.id) as u8;
            let (byte, mask) = (usize::from(bit / 8), 0x80 >> (bit % 8));
            let (zeros, ones) = run.split_at(run.partition_point(|c| c.id.0[byte] & mask == 0));
            let (near, far) = if self.key.bit(bit) { (ones, zeros) } else { (zeros, ones) };
            self.pending_halves.push(far);
            run = near;
        }
        run.first()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use rand::{RngExt, SeedableRng, rngs::StdRng};
    use strew_wire::{NodeId, Peer};

    use super::*;

    #[test]
    fn iteration_order_matches_xor_sort_for_long_shared_prefixes() {
        let enr = enr::Enr::empty(&enr::CombinedKey::generate_secp256k1()).unwrap();
        let contact = Contact::from_source(Peer::from_enr(enr), Instant::now());
        let mut rng = StdRng::seed_from_u64(1);
        for count in 0..200 {
            // Each id differs from the previous one in up to 3 bits.
            let mut point = Key(rng.random());
            let mut next = || {
                point = (0..rng.random_range(1..4)).fold(point, |key, _| key.flip(rng.random()));
                point
            };
            let mut ids = Vec::from_iter((0..count).map(|_| NodeId(next().0)));
            let keys = [next(), Key([0; 32]), Key([255; 32])];
            ids.sort_unstable();
            ids.dedup();
            let sorted =
                Vec::from_iter(ids.iter().map(|id| Contact { id: *id, ..contact.clone() }));
            for key in keys.into_iter().chain(sorted.iter().step_by(7).map(|c| c.id.key())) {
                ids.sort_by_key(|id| key.distance(id));
                assert_eq!(Vec::from_iter(Closest::new(key, &sorted).map(|c| c.id)), ids);
            }
        }
    }
}
