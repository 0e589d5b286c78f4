//! Tracks the densest clusters of ids in the view.

use super::contact::Contact;

/// A key is crowded if the range around it that should have up to 2, 4 or 8 nodes has this many. By
/// chance that happens to under one range in a billion.
pub(super) const MIN_CROWD_SIZES: [usize; 3] = [16, 24, 40];

/// For each crowd size, the longest prefix that so many contacts have shared. It rules out a crowd
/// without a look at any key.
pub(super) type ClusterDepths = [usize; MIN_CROWD_SIZES.len()];

/// Updates `depths` for the new contact at `index` of the sorted `contacts`.
pub(super) fn update_cluster_depths(
    depths: &mut ClusterDepths,
    contacts: &[Contact],
    index: usize,
) {
    for (depth, size) in depths.iter_mut().zip(MIN_CROWD_SIZES) {
        let around = &contacts[index.saturating_sub(size - 1)..contacts.len().min(index + size)];
        let depths = around.windows(size).map(|run| run[0].id.key().shared_bits(&run[size - 1].id));
        *depth = depths.fold(*depth, usize::max);
    }
}
