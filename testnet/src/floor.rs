//! The floor, a lower bound on the time of a put: its payload is sent as bare TALK_REQs directly to
//! the closest nodes.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use strew::{Key, Peer, Transport};
use strew_wire::{
    Protocol,
    budget::{self, RUN},
};
use tokio::{task::coop::unconstrained, time::Instant};

use crate::{
    bare_request::{BARE_MARKER, BARE_RESPONSE},
    error::Error,
    network::Testnet,
    run::Run,
};

/// The maximum number of sends of one packet before the measurement is abandoned.
const MAX_ATTEMPTS: u32 = 20;

/// The maximum number of requests in flight.
const MAX_WINDOW: usize = 16_384;

#[derive(Clone)]
struct Owner {
    peer: Peer,
    /// The bytes that remain to be sent to `peer`.
    bytes: usize,
}

/// Returns the shortest time to send `samples` (sizes by key) over several window sizes, each from
/// a new originator.
pub(crate) async fn measure_floor(
    net: &Testnet,
    run: &Run,
    samples: &BTreeMap<Key, usize>,
) -> Result<Option<Duration>, Error> {
    let (spec, warm) = (&run.network, run.workload.warm);
    let (participants, mut bytes_by_owner) =
        (net.index_participants(), BTreeMap::<_, usize>::new());
    for (key, size) in samples {
        for owner in participants.find_closest(key, run.workload.get_sample_replicas().get().into())
        {
            *bytes_by_owner.entry(owner).or_default() += *size.max(&1);
        }
    }
    let owner =
        |(index, bytes): (usize, _)| Owner { peer: net.hosts()[index].record().clone(), bytes };
    let owners: Vec<_> = bytes_by_owner.into_iter().map(owner).collect();
    // Bare requests fail with evicted sessions, a low MTU or a packet filter.
    if spec.has_restricted_nodes() || owners.len() > net.get_link_config().connections {
        return Ok(None);
    }
    owners.iter().for_each(|owner| _ = owner.peer.get_public_key());

    let round_trip = 2 * spec.get_mean_latency();
    let windows = match spec.get_origin_uplink_mbps() {
        // The window is the number of full packets that the uplink sends in one round trip plus
        // `share` of its queue delay.
        Some(mbps) => [0.05, 0.25, 0.75].map(|share| {
            let seconds = (round_trip + spec.get_queue_delay().mul_f64(share)).as_secs_f64();
            MAX_WINDOW.min(1 + (seconds * mbps * 1e6 / (8 * budget::DATAGRAM) as f64) as usize)
        }),
        None if round_trip.is_zero() => [64, 256, 1024],
        None => [1024, 4096, MAX_WINDOW],
    };
    let mut min_time: Option<Duration> = None;
    for window in windows {
        let transport = net.create_unlisted_transport().await?;
        if warm {
            let handshakes = owners.iter().map(|owner| Owner { bytes: 1, ..owner.clone() });
            send_payload(&*transport, handshakes.collect(), false, 256).await;
        }
        let start = Instant::now();
        if send_payload(&*transport, owners.clone(), warm, window).await {
            min_time = min_time.into_iter().chain([start.elapsed()]).min();
        }
        // If the stopped sender stayed in discv5's tables, it would delay the lookups of per-key.
        let id = enr::NodeId::new(&transport.local().id().0);
        net.hosts()
            .iter()
            .filter_map(|host| host.get_discv5())
            .for_each(|d| _ = d.remove_node(&id));
    }
    Ok(min_time)
}

/// Returns whether every request was acknowledged.
async fn send_payload(
    transport: &dyn Transport,
    mut owners: Vec<Owner>,
    warm: bool,
    window: usize,
) -> bool {
    let handshake_payload_limit =
        budget::compute_handshake_body_limit(transport.local().record().len());
    let send_request = |peer: &Peer, index: usize, size: usize, attempt_count: u32| {
        let sent = transport.request(peer, Protocol::Frames, vec![BARE_MARKER; size]);
        sent.map(move |result| {
            (index, size, attempt_count, result.is_ok_and(|body| body == BARE_RESPONSE))
        })
    };
    let mut is_open = vec![warm; owners.len()];
    let mut pending_counts = vec![0; owners.len()];
    let mut ready_queue: VecDeque<_> = (0..owners.len()).collect();
    let mut in_flight = FuturesUnordered::new();
    loop {
        while in_flight.len() < window
            && let Some(index) = ready_queue.pop_front()
        {
            let owner = &mut owners[index];
            let (burst_size, packet) =
                if is_open[index] { (RUN, budget::TALK_REQ) } else { (1, handshake_payload_limit) };
            for _ in 0..burst_size.min(owner.bytes.div_ceil(packet)) {
                let size = packet.min(owner.bytes);
                owner.bytes -= size;
                pending_counts[index] += 1;
                in_flight.push(send_request(&owner.peer, index, size, 1));
            }
            // A host drops requests once 100 are queued.
            if is_open[index] && owner.bytes > 0 && pending_counts[index] < 4 * RUN {
                ready_queue.push_back(index);
            }
        }
        tokio::task::consume_budget().await;
        let Some((index, size, attempt_count, is_acknowledged)) =
            unconstrained(in_flight.next()).await
        else {
            return true;
        };
        if is_acknowledged {
            pending_counts[index] -= 1;
            let was_blocked = !is_open[index] || pending_counts[index] == 3 * RUN;
            is_open[index] = true;
            if was_blocked && owners[index].bytes > 0 && !ready_queue.contains(&index) {
                ready_queue.push_back(index);
            }
        } else if attempt_count < MAX_ATTEMPTS {
            in_flight.push(send_request(&owners[index].peer, index, size, attempt_count + 1));
        } else {
            return false;
        }
    }
}
