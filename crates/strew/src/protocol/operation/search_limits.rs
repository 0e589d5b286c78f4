//! Conditions under which a get ends before every key has a result.

use foldhash::HashMap;
use smallvec::SmallVec;
use strew_wire::Key;

use crate::protocol::query::SEARCH_WIDTH;

#[derive(Clone)]
pub(crate) struct SearchLimits {
    /// The maximum number of closest nodes to query. Only a full search also queries providers.
    pub(crate) width: usize,
    /// Whether the get ends once its last keys take much longer than the others did.
    pub(crate) skips_tail: bool,
    pub(crate) quorums: Quorums,
}

/// Groups of keys, of each of which any few values suffice.
#[derive(Clone, Default)]
pub(crate) struct Quorums {
    /// The indices of the groups of each key that has no value yet.
    groups: HashMap<Key, SmallVec<u32, 2>>,
    /// The values that each group lacks, and their sum.
    missing_counts: Vec<usize>,
    total_missing: usize,
}

impl Default for SearchLimits {
    fn default() -> Self {
        Self { width: SEARCH_WIDTH, skips_tail: false, quorums: Quorums::default() }
    }
}

impl Quorums {
    pub(crate) fn add_group(&mut self, keys: &[Key], required_count: usize) {
        let index = self.missing_counts.len() as u32;
        keys.iter().for_each(|key| self.groups.entry(*key).or_default().push(index));
        self.missing_counts.push(required_count);
        self.total_missing += required_count;
    }

    pub(crate) fn record_value(&mut self, key: &Key) {
        for index in self.groups.remove(key).into_iter().flatten() {
            let count = &mut self.missing_counts[index as usize];
            self.total_missing -= usize::from(*count > 0);
            *count = count.saturating_sub(1);
        }
    }

    /// Whether there are groups, and each has enough values.
    pub(super) fn are_reached(&self) -> bool {
        !self.missing_counts.is_empty() && self.total_missing == 0
    }
}
