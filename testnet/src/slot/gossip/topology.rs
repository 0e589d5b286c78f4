//! Which columns each gossipsub node subscribes to, and which nodes are connected. No I/O.

use foldhash::HashSet;
use rand::{
    rngs::StdRng,
    seq::{SliceRandom, index},
};
use strew_das::{BlockSampleOptions, CELLS};

/// What a client with 200 peers has on average, and the largest mesh of the specification.
const PEERS_PER_SUBNET: usize = 12;

pub(super) struct Topology {
    /// The columns of each peer. A builder has all.
    pub(super) columns: Vec<Vec<u8>>,
    /// Pairs of a dialer and a listener, in random order.
    pub(super) connections: Vec<(usize, usize)>,
}

impl Topology {
    /// Each peer dials samplers of its subnets until it has enough in each.
    pub(super) fn generate(
        peer_count: usize,
        is_builder: impl Fn(usize) -> bool,
        rng: &mut StdRng,
    ) -> Self {
        let sample_count = BlockSampleOptions::default().column_count.into();
        let draw_columns = |peer| match is_builder(peer) {
            true => Vec::from_iter(0..CELLS),
            false => {
                index::sample(rng, CELLS.into(), sample_count).iter().map(|i| i as u8).collect()
            }
        };
        let columns = Vec::from_iter((0..peer_count).map(draw_columns));
        let mut subnets = vec![Vec::new(); CELLS.into()];
        for peer in (0..peer_count).filter(|peer| !is_builder(*peer)) {
            columns[peer].iter().for_each(|column| subnets[usize::from(*column)].push(peer));
        }
        let (mut connections, mut neighbours) = (Vec::new(), vec![HashSet::default(); peer_count]);
        for (peer, column) in
            (0..peer_count).flat_map(|peer| columns[peer].iter().map(move |c| (peer, *c)))
        {
            let others =
                subnets[usize::from(column)].iter().copied().filter(|other| *other != peer);
            let (connected, mut candidates): (Vec<_>, Vec<_>) =
                others.partition(|other| neighbours[peer].contains(other));
            candidates.shuffle(rng);
            for other in
                candidates.into_iter().take(PEERS_PER_SUBNET.saturating_sub(connected.len()))
            {
                neighbours[peer].insert(other);
                neighbours[other].insert(peer);
                connections.push((peer, other));
            }
        }
        connections.shuffle(rng);
        Self { columns, connections }
    }
}
