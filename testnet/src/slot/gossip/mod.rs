//! A slot on PeerDAS's 128 gossipsub subnets.
//!
//! The links and the measurements are on virtual time. `libp2p-gossipsub` has real timers, so virtual
//! time is held to real time divided by a scale, and the library's durations are multiplied by it.

mod node;
mod streams;
mod topology;
mod transport;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use libp2p_gossipsub::ConfigBuilder;
use node::{Command, GossipSwarm, SlotState, build_config, build_topic};
use parking_lot::Mutex;
use rand::{Rng, RngExt, SeedableRng, rngs::StdRng};
use streams::{StreamNetwork, compute_transmission_time, derive_host_id};
use strew_das::CELLS;
use strew_sim::{AccessLink, compute_kzg_cost};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};
use topology::Topology;
use transport::{ModelTransport, SharedNetwork, build_address};

use super::{
    block::remove_share,
    report::{GossipMetrics, SlotReport},
    settings::{SLOT_DURATION, SlotRun},
};
use crate::{
    meter::to_millis,
    report::{NodeRow, SamplerRow},
    spec::{ORIGINATOR, READER, RandomStream, Spec, ValidatorCost},
};

const TICK: Duration = Duration::from_millis(1);

/// A `DataColumnSidecar` has this many bytes, and this many more for each blob.
const SIDECAR_BASE_SIZE: usize = 356;
const SIDECAR_BLOB_SIZE: usize = 2144;

/// One core keeps up with real time for about this product of nodes and blobs.
const REAL_TIME_CAPACITY: f64 = 1400.0;

/// The connections that are opened in one tick, and the time in which the meshes then settle.
const DIALS_PER_TICK: usize = 100;
const SETTLING_TIME: Duration = Duration::from_secs(3);

struct Experiment<'a> {
    run: &'a SlotRun,
    spec: &'a Spec,
    links: Vec<AccessLink>,
    network: SharedNetwork,
    topology: Topology,
    /// The peer with a host's index is on that host. A further one is the builder's second identity.
    peers: Vec<mpsc::UnboundedSender<Command>>,
    state: Arc<SlotState>,
    time_scale: f64,
    _tasks: JoinSet<()>,
}

pub(super) async fn run_slot(run: &SlotRun, spec: &Spec) -> SlotReport {
    let mut rng = StdRng::seed_from_u64(spec.seed);
    let experiment = Experiment::start(run, spec, &mut rng);
    let mean_mesh_size = experiment.form_meshes().await;
    experiment.measure_slot(mean_mesh_size, &mut rng).await
}

impl<'a> Experiment<'a> {
    fn start(run: &'a SlotRun, spec: &'a Spec, rng: &mut StdRng) -> Self {
        let time_scale = (spec.nodes as f64 * f64::from(run.blobs) / REAL_TIME_CAPACITY).max(1.0);
        let network = Arc::new(Mutex::new(StreamNetwork::new(spec.nodes, spec.seed)));
        let hosts = (0..spec.nodes).chain(run.batch_publish.then_some(ORIGINATOR));
        let transports = ModelTransport::create_peers(&network, hosts);
        let is_builder = |peer| peer == ORIGINATOR || peer == spec.nodes;
        let topology = Topology::generate(transports.len(), is_builder, rng);
        let cell_count = if spec.validator == ValidatorCost::Kzg { run.blobs.into() } else { 0 };
        let state = Arc::new(SlotState {
            verification_time: compute_kzg_cost(cell_count).mul_f64(spec.get_cpu_scale()),
            header_time: OnceLock::new(),
            progress: Mutex::new(vec![(0, None); transports.len()]),
            dropped_message_count: Mutex::new(0),
        });
        let (mut peers, mut tasks) = (Vec::new(), JoinSet::new());
        for (index, transport) in transports.into_iter().enumerate() {
            let mut config = build_config(run.gossip.unwrap_or_default(), time_scale, rng.random());
            let mut columns = &topology.columns[index][..];
            if run.batch_publish && is_builder(index) {
                columns = &[];
                limit_to_single_copies(&mut config);
            }
            let (swarm, (sender, commands)) =
                (node::create_swarm(transport, &config, columns), mpsc::unbounded_channel());
            tasks.spawn(node::run_node(index, swarm, commands, state.clone()));
            peers.push(sender);
        }
        let links = spec.generate_access_links();
        Self { run, spec, links, network, topology, peers, state, time_scale, _tasks: tasks }
    }

    /// Returns the mean size of a sampler's mesh.
    async fn form_meshes(&self) -> f64 {
        for connections in self.topology.connections.chunks(DIALS_PER_TICK) {
            for &(dialer, listener) in connections {
                self.send_command(dialer, move |swarm| _ = swarm.dial(build_address(listener)));
            }
            self.advance_tick().await;
        }
        self.run_network(SETTLING_TIME, || false).await;
        let mut sizes = Vec::new();
        for index in ORIGINATOR + 1..self.spec.nodes {
            let (sender, receiver) = oneshot::channel();
            self.send_command(index, |swarm| {
                let behaviour = swarm.behaviour();
                _ = sender.send(Vec::from_iter(
                    behaviour.topics().map(|topic| behaviour.mesh_peers(topic).count()),
                ));
            });
            sizes.extend(receiver.await.unwrap_or_default());
        }
        sizes.iter().sum::<usize>() as f64 / sizes.len() as f64
    }

    async fn measure_slot(&self, mean_mesh_size: f64, rng: &mut StdRng) -> SlotReport {
        let Self { run, spec, state, .. } = self;
        let crashed = spec.select_share(
            (READER + 1..spec.nodes).collect(),
            spec.crash_before,
            RandomStream::CrashBefore,
        );
        let samplers =
            Vec::from_iter((ORIGINATOR + 1..spec.nodes).filter(|index| !crashed.contains(index)));
        let (start, before) = (Instant::now(), self.network.lock().list_traffic());
        crashed.iter().for_each(|index| self.network.lock().stop_host(*index));
        self.network.lock().set_links(spec.get_conditions(), &self.links);
        state.header_time.get_or_init(|| start + Duration::from_millis(run.header_delay_ms.into()));
        let has_ended = || {
            let progress = state.progress.lock();
            samplers.iter().all(|index| progress[*index].0 == self.topology.columns[*index].len())
                && self.network.lock().is_idle()
        };
        let ((), max_clock_lag) =
            tokio::join!(self.publish_columns(rng), self.run_network(SLOT_DURATION, has_ended));

        let (after, progress) = (self.network.lock().list_traffic(), state.progress.lock());
        let create_sampler_row = |&node: &usize| {
            let (asked, (found, time)) = (self.topology.columns[node].len(), progress[node]);
            let complete_ms = time.filter(|_| found == asked).map(|time| to_millis(time - start));
            SamplerRow {
                slot: 0,
                node,
                region: self.links[node].get_region_name(),
                asked,
                found,
                complete_ms,
            }
        };
        let create_node_row = |node: usize| {
            let role = if node == ORIGINATOR { "originator" } else { "participant" };
            NodeRow::new(
                node,
                derive_host_id(node),
                role,
                !crashed.contains(&node),
                &self.links[node],
                after[node],
            )
        };
        let traffic = Vec::from_iter(
            after.iter().zip(before).map(|(after, before)| after.subtract_traffic(before)),
        );
        let gossip = GossipMetrics {
            mean_mesh_size,
            dropped_messages: *state.dropped_message_count.lock(),
            time_scale: self.time_scale,
            max_clock_lag_ms: to_millis(max_clock_lag),
        };
        let nodes = (0..spec.nodes).map(create_node_row).collect();
        SlotReport {
            gossip: Some(gossip),
            ..SlotReport::new(samplers.iter().map(create_sampler_row).collect(), nodes, &traffic)
        }
    }

    /// A batch sends the columns one after the other, and then again from the last to the first.
    async fn publish_columns(&self, rng: &mut StdRng) {
        let size = SIDECAR_BASE_SIZE + SIDECAR_BLOB_SIZE * usize::from(self.run.blobs);
        let generate_sidecar = |column: u8| {
            let mut sidecar = vec![0; size];
            rng.fill_bytes(&mut sidecar);
            (column, sidecar)
        };
        let sidecars =
            remove_share((0..CELLS).map(generate_sidecar).collect(), self.run.withhold, rng);
        let first_copies = sidecars.iter().map(|sidecar| (ORIGINATOR, sidecar));
        let second_copies = sidecars
            .iter()
            .rev()
            .filter(|_| self.run.batch_publish)
            .map(|sidecar| (self.spec.nodes, sidecar));
        let (mut time, interval) =
            (Instant::now(), compute_transmission_time(size, self.links[ORIGINATOR].uplink_bps));
        for (peer, (column, sidecar)) in first_copies.chain(second_copies) {
            let (topic, sidecar) = (build_topic(*column), sidecar.clone());
            // Publishing fails only if no node samples the column.
            self.send_command(peer, |swarm| _ = swarm.behaviour_mut().publish(topic, sidecar));
            if self.run.batch_publish {
                time += interval;
                sleep_until(time - TICK).await;
            }
        }
    }

    /// Returns the most by which virtual time has fallen behind scaled real time.
    async fn run_network(&self, max_duration: Duration, has_ended: impl Fn() -> bool) -> Duration {
        let (start, real_start, mut max_lag) =
            (Instant::now(), std::time::Instant::now(), Duration::ZERO);
        while start.elapsed() < max_duration && !has_ended() {
            self.advance_tick().await;
            let (due, elapsed) = (start.elapsed().mul_f64(self.time_scale), real_start.elapsed());
            max_lag = max_lag.max(elapsed.saturating_sub(due).div_f64(self.time_scale));
            std::thread::sleep(due.saturating_sub(elapsed));
        }
        max_lag
    }

    async fn advance_tick(&self) {
        let now = Instant::now().into_std();
        self.network.lock().advance_time(now, now + TICK);
        sleep(TICK).await;
    }

    fn send_command(&self, peer: usize, command: impl FnOnce(&mut GossipSwarm) + Send + 'static) {
        _ = self.peers[peer].send(Box::new(command));
    }
}

/// Makes a peer without subscriptions publish to one peer, and announce nothing.
fn limit_to_single_copies(config: &mut ConfigBuilder) {
    config.mesh_outbound_min(0).mesh_n_low(1).mesh_n(1).gossip_lazy(0).gossip_factor(0.0);
}
