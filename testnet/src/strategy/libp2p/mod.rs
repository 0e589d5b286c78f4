//! The same experiment on a network of rust-libp2p Kademlia nodes.

mod counting;
mod peer;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use counting::WriteCounts;
use libp2p::{identity::Keypair, kad::KBucketKey};
use peer::{Command, Kademlia, Query, Results, to_record_key};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use strew::{Bytes, Key, NodeId};
use strew_sim::Traffic;
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
    time::Instant,
};

use crate::{
    error::Error,
    jobs::Watcher,
    meter::{Cost, MemoryMonitor, run_with_timeline},
    reading::{describe_missing_samples, index_by_key, select_random_keys},
    report::{GetMetrics, PutMetrics, Report, Slot, WarmUpMetrics},
    run::Run,
    spec::{ORIGINATOR, READER},
    strategy::sum_acked_copies,
    tables::NodeIndex,
    udp::raise_open_file_limit,
};

/// One listener, and both ends of a connection with each of the originator, the reader and the node
/// that warms up the process.
const FILES_PER_NODE: usize = 7;

struct Network {
    nodes: Vec<mpsc::Sender<Command>>,
    node_index: NodeIndex,
    stored: Arc<AtomicU64>,
    /// Indexed by node.
    counts: Vec<Arc<WriteCounts>>,
    _tasks: JoinSet<()>,
}

pub(crate) async fn run_experiment(run: &Run, watcher: &Watcher) -> Result<Report, Error> {
    let begin_stage = |name| watcher(name, Arc::new(|| (0, 0)));
    begin_stage("starting nodes");
    let (net, workload) = (Network::start(run).await?, &run.workload);
    let (mut warm, mut slots, mut errors, mut start) =
        (None, Vec::new(), Vec::new(), Instant::now());
    for slot in 0..workload.slots.get() {
        let values = index_by_key(&workload.generate_values(run.network.seed, slot).await?);
        if slot == 0 && !workload.skip_floor {
            // The other strategies' process is warmed up by the floor's traffic.
            begin_stage("warming up the process");
            let queries =
                values.iter().map(|(key, value)| Query::Put(key.flip(u8::MAX), value.clone()));
            net.run_queries(run.network.nodes - 1, queries).await;
        }
        if workload.warm && slot == 0 {
            begin_stage("warming up");
            let all = index_by_key(&workload.generate_all_values(run.network.seed).await?);
            let (_, cost) =
                net.run_queries(ORIGINATOR, all.into_keys().map(Query::FindClosest)).await;
            let (known, open) = net
                .inspect_swarm(ORIGINATOR, |swarm| {
                    let known = swarm.behaviour_mut().kbuckets().map(|b| b.num_entries()).sum();
                    (known, swarm.connected_peers().count())
                })
                .await;
            (warm, start) = (
                Some(WarmUpMetrics { cost, known, open, maintenance_bytes_per_node_hour: None }),
                Instant::now(),
            );
        }
        workload.wait_for_slot(start, slot).await;
        begin_stage("putting");
        let (put, error) = net.put_values(&values, workload.get_sample_replicas().get()).await;
        begin_stage("reading back");
        let keys = select_random_keys(values.keys(), workload.sample, run.network.seed);
        let (get_results, cost) =
            net.run_queries(READER, keys.iter().copied().map(Query::Get)).await;
        let is_expected = |key: &&Key| {
            get_results.values.get(&to_record_key(key)).is_some_and(|v| *v == values[key])
        };
        let get = GetMetrics {
            reader_received_bytes: 0,
            cost,
            asked: keys.len() as u64,
            found: keys.iter().filter(is_expected).count() as u64,
        };
        errors.extend(
            error
                .map(|error| format!("put: {error}"))
                .into_iter()
                .chain(describe_missing_samples(&get)),
        );
        slots.push(Slot { put, get, samplers: None });
    }
    Ok(run.create_report(warm, slots, errors))
}

/// Returns the position of a key or a peer in libp2p's keyspace.
fn compute_keyspace_position<T>(key: KBucketKey<T>) -> NodeId {
    NodeId(key.hashed_bytes().try_into().expect("a SHA-256 digest"))
}

impl Network {
    async fn start(run: &Run) -> Result<Self, Error> {
        let spec = &run.network;
        raise_open_file_limit(FILES_PER_NODE * spec.nodes)?;
        let (mut rng, mut swarms, mut peers) =
            (StdRng::seed_from_u64(spec.seed), Vec::new(), Vec::new());
        let counts = Vec::from_iter((0..spec.nodes).map(|_| Arc::<WriteCounts>::default()));
        for node_counts in &counts {
            let key = Keypair::ed25519_from_bytes(rng.random::<[u8; 32]>()).expect("32 bytes");
            let (swarm, address) = peer::start_swarm(
                key,
                run.workload.get_sample_replicas().into(),
                node_counts.clone(),
            )
            .await?;
            peers.push((*swarm.local_peer_id(), address));
            swarms.push(swarm);
        }
        let ids: Vec<_> =
            peers.iter().map(|(id, _)| compute_keyspace_position(KBucketKey::from(*id))).collect();
        let node_index = NodeIndex::new(ids.iter().copied().zip(0..));
        let (mut nodes, mut tasks, stored) =
            (Vec::new(), JoinSet::new(), Arc::<AtomicU64>::default());
        for (mut swarm, id) in swarms.into_iter().zip(&ids) {
            let table = node_index.generate_table(id, spec.tables, spec.seed);
            peer::fill_table(&mut swarm, table.iter().map(|index| peers[*index].clone())).await;
            let (sender, commands) = mpsc::channel(1);
            tasks.spawn(peer::run_event_loop(swarm, commands, stored.clone()));
            nodes.push(sender);
        }
        Ok(Self { nodes, node_index, stored, counts, _tasks: tasks })
    }

    async fn put_values(
        &self,
        values: &BTreeMap<Key, Bytes>,
        replicas: u16,
    ) -> (PutMetrics, Option<String>) {
        let (memory, payload_size) =
            (MemoryMonitor::start(), values.values().map(Bytes::len).sum::<usize>());
        let put = self.run_queries(
            ORIGINATOR,
            values.iter().map(|(key, value)| Query::Put(*key, value.clone())),
        );
        let (stored, sent_before) =
            (self.stored.clone(), self.counts[ORIGINATOR].byte_count.load(Relaxed));
        let ((results, cost), timeline) =
            run_with_timeline(put, move || stored.load(Relaxed)).await;
        let memory_bytes = Some(payload_size as u64 + memory.finish_measurement());
        let origin_sent_bytes = self.counts[ORIGINATOR].byte_count.load(Relaxed) - sent_before;
        let mut copies: Vec<_> =
            results.copies.iter().map(|copies| replicas.min(*copies)).collect();
        copies.resize(values.len(), 0);
        let (acked_copies, error) = sum_acked_copies(&copies, replicas);

        let (mut stored_copies, mut stored_bytes, mut closest_count) = (0, 0, 0);
        for node in 0..self.nodes.len() {
            for key in self.inspect_swarm(node, peer::list_replica_keys).await {
                if let Some(value) =
                    key.as_ref().try_into().ok().and_then(|key| values.get(&Key(key)))
                {
                    // An originator of libp2p does not count itself among the closest.
                    let target = compute_keyspace_position(KBucketKey::new(key)).key();
                    let closest = self.node_index.find_closest(&target, usize::from(replicas) + 1);
                    let mut owners =
                        closest.iter().filter(|n| **n != ORIGINATOR).take(replicas.into());
                    closest_count += u32::from(owners.any(|owner| *owner == node));
                    stored_copies += 1;
                    stored_bytes += value.len() as u64;
                }
            }
        }
        let metrics = PutMetrics {
            cost,
            floor_ms: None,
            samples: values.len() as u64,
            payload_bytes: payload_size as u64,
            origin_sent_bytes,
            acked_copies,
            stored_copies,
            stored_bytes,
            on_closest: f64::from(closest_count) / stored_copies.max(1) as f64,
            memory_bytes,
            timeline,
            load: None,
        };
        (metrics, error)
    }

    async fn run_queries(
        &self,
        node: usize,
        queries: impl Iterator<Item = Query>,
    ) -> (Results, Cost) {
        let (reply, results) = oneshot::channel();
        let (command, before, start) =
            (Command::Run(queries.collect(), reply), self.get_traffic(), Instant::now());
        _ = self.nodes[node].send(command).await;
        let (results, time) = (results.await.unwrap_or_default(), start.elapsed());
        let cost = Cost {
            requests: results.requests,
            ..Cost::from_traffic_delta(before, self.get_traffic(), time)
        };
        (results, cost)
    }

    /// Each write to a TCP stream counts as a datagram.
    fn get_traffic(&self) -> Traffic {
        let datagrams = self.counts.iter().map(|counts| counts.write_count.load(Relaxed)).sum();
        let bytes = self.counts.iter().map(|counts| counts.byte_count.load(Relaxed)).sum();
        Traffic { datagrams, bytes, ..Traffic::default() }
    }

    async fn inspect_swarm<T: Default + Send + 'static>(
        &self,
        node: usize,
        read: fn(&mut Kademlia) -> T,
    ) -> T {
        let (reply, receiver) = oneshot::channel();
        _ = self.nodes[node]
            .send(Command::Inspect(Box::new(move |swarm| _ = reply.send(read(swarm)))))
            .await;
        receiver.await.unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{spec::Spec, workload::Workload};

    #[tokio::test]
    async fn nodes_do_not_bootstrap_automatically() {
        let run = Run::new(Spec::real(30, 1), Workload::new_generated(1, 1));
        let net = Network::start(&run).await.unwrap();
        // Without the workaround in `fill_table`, the automatic bootstrap starts after 500 ms.
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        for node in 0..30 {
            assert_eq!(net.inspect_swarm(node, |swarm| swarm.connected_peers().count()).await, 0);
        }
    }
}
