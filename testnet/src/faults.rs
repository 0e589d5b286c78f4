//! Changes to a network's membership before and after a put.

use std::{net::Ipv4Addr, time::Duration};

use enr::EnrKey;
use futures::future::try_join_all;
use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};
use strew::{Key, NodeId};
use strew_sim::Packet;
use strew_wire::{
    message::Request,
    packet::{Frame, Push},
};
use tokio::time::{Instant, sleep, sleep_until};

use crate::{
    byzantine,
    error::Error,
    network::{MAX_CONCURRENT_JOINS, Testnet},
    spec::{ByzantineMode, ORIGINATOR, READER, RandomStream},
    udp::derive_key,
};

const SYBIL_SUBNET_COUNT: usize = 8;

/// Stops `share` of the network's size, selected from the participants other than the originator
/// and the reader.
pub(crate) fn crash_nodes(net: &Testnet, share: f64, stream: RandomStream) {
    let candidates = (READER + 1..net.hosts().len()).filter(|i| net.hosts()[*i].is_participant());
    let crashed = net.get_spec().select_share(candidates.collect(), share, stream);
    crashed.into_iter().for_each(|index| net.stop_host(index));
}

/// Adds the nodes of `--sybils`, each closer to `key` than every other node.
pub async fn add_sybils(net: &mut Testnet, key: Key) -> Result<(), Error> {
    let spec = net.get_spec().clone();
    let (mut rng, mut sybils) = (spec.create_rng(RandomStream::Sybils), Vec::new());
    let max_distance = net.hosts().iter().map(|host| key.distance(&host.get_id())).min();
    while sybils.len() < spec.sybils {
        let secret = rng.random();
        let id = NodeId(enr::NodeId::from(derive_key(secret).public()).raw());
        if Some(key.distance(&id)) < max_distance {
            let (subnet, host) =
                (sybils.len() % SYBIL_SUBNET_COUNT, sybils.len() / SYBIL_SUBNET_COUNT);
            let identity = (secret, Ipv4Addr::new(127, 255, subnet as u8, 2 + host as u8));
            let (link, bootnode) =
                (spec.generate_unrestricted_link(&mut rng), net.find_closest(&key, 1)[0]);
            let index = net.launch_node(Some(identity), link, bootnode).await?;
            net.hosts()[index].wait_until_joined().await?;
            sybils.push((index, ByzantineMode::Discard));
        }
    }
    byzantine::install_byzantine_nodes(
        net.hosts(),
        net.get_spec(),
        &net.get_link_config(),
        "sybil",
        sybils,
    );
    Ok(())
}

/// Applies `--crash-after`, `--grow` and `--churn-hours`, and returns the index of the reader, and
/// the bytes of repair during the churn.
pub(crate) async fn apply_post_put_faults(
    net: &mut Testnet,
) -> Result<(usize, Option<u64>), Error> {
    let spec = net.get_spec().clone();
    let mut rng = spec.create_rng(RandomStream::Membership);
    if let Some(share) = spec.crash_after {
        net.stop_host(ORIGINATOR);
        crash_nodes(net, share, RandomStream::CrashAfter);
    }
    if let Some(factor) = spec.grow {
        grow_network(net, spec.count_share(factor) - spec.nodes, &mut rng).await?;
    }
    let mut repair_bytes = None;
    if let Some((hours, session_hours)) = spec.churn_hours.zip(spec.session_hours) {
        net.stop_host(ORIGINATOR);
        net.get_simulation().inspect(|network| network.select_traffic(is_repair_request));
        let read_bytes =
            |net: &Testnet| net.get_simulation().map_or(0, |n| n.get_selected_traffic().bytes);
        let start_bytes = read_bytes(net);
        replace_nodes(net, hours, session_hours, &mut rng).await?;
        repair_bytes = Some(read_bytes(net) - start_bytes);
    }
    if spec.grow.or(spec.churn_hours).is_none() {
        return Ok((READER, None));
    }
    Ok((net.join_new_host(select_bootnode(net, &mut rng)?).await?, repair_bytes))
}

/// FIND fits one packet, and the responses that need pulls are almost all its own.
fn is_repair_request(packet: Packet<'_>) -> bool {
    let is_find = |push: &Push| {
        push.total == 1 && matches!(Request::decode(&push.chunk), Ok(Request::Find(_)))
    };
    matches!(Frame::decode(packet.body), Ok(Frame::Push(push)) if !is_find(&push))
}

/// Adds `count` nodes, waits, and stops all nodes that were there before.
async fn grow_network(net: &mut Testnet, count: usize, rng: &mut StdRng) -> Result<(), Error> {
    let (first_count, bootnode) = (net.hosts().len(), select_bootnode(net, rng)?);
    while net.hosts().len() < first_count + count {
        let start = net.hosts().len();
        // Joins overlap, but few enough that the established nodes stay in the majority.
        for _ in 0..MAX_CONCURRENT_JOINS
            .max(start / MAX_CONCURRENT_JOINS)
            .min(first_count + count - start)
        {
            net.launch_node(None, net.get_spec().generate_access_link(rng), bootnode).await?;
        }
        try_join_all(net.hosts()[start..].iter().map(|host| host.wait_until_joined())).await?;
    }
    sleep(net.get_spec().get_grow_wait()).await;
    (0..first_count).for_each(|index| net.stop_host(index));
    Ok(())
}

/// Each participant leaves after an exponential session, and a new node replaces it.
async fn replace_nodes(
    net: &mut Testnet,
    hours: f64,
    session_hours: f64,
    rng: &mut StdRng,
) -> Result<(), Error> {
    let mut members =
        Vec::from_iter((0..net.hosts().len()).filter(|i| net.hosts()[*i].is_participant()));
    let (start, mut elapsed_hours) = (Instant::now(), 0.0);
    loop {
        // The minimum of n exponential sessions is exponential, with 1/n of their mean.
        elapsed_hours -= (1.0 - rng.random::<f64>()).ln() * session_hours / members.len() as f64;
        sleep_until(start + Duration::from_secs_f64(3600.0 * elapsed_hours.min(hours))).await;
        if elapsed_hours >= hours {
            return Ok(());
        }
        net.retire_host(members.swap_remove(rng.random_range(0..members.len())));
        let (link, bootnode) =
            (net.get_spec().generate_access_link(rng), select_bootnode(net, rng)?);
        members.push(net.launch_node(None, link, bootnode).await?);
    }
}

/// Selects one of the longest-running nodes without NAT, MTU limit or packet filter, like a real
/// bootnode.
fn select_bootnode(net: &Testnet, rng: &mut StdRng) -> Result<usize, Error> {
    let is_usable = |index: &usize| {
        let host = &net.hosts()[*index];
        host.is_reachable_participant()
            && !host.access_link.has_packet_filter
            && host.access_link.max_payload_size.is_none()
    };
    let candidates =
        Vec::from_iter((0..net.hosts().len()).filter(is_usable).take(MAX_CONCURRENT_JOINS));
    let message = "no unrestricted participant is left to serve as a bootnode";
    candidates.choose(rng).copied().ok_or_else(|| Error::Settings(message.into()))
}
