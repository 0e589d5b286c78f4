//! Runs the slots, and measures the last.

use std::{
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use foldhash::HashSet;
use futures::{StreamExt, stream};
use parking_lot::{Mutex, RwLock};
use strew::Config;
use strew_das::{CellValidator, Commitment, SegmentValidator};
use strew_sim::NodeTraffic;
use strew_wire::PeerCache;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};

use super::{
    block::Block,
    gossip,
    report::{SlotBytes, SlotReport},
    settings::{SLOT_DURATION, SlotRun, SlotStrategy},
};
use crate::{
    error::Error,
    faults::crash_nodes,
    meter::to_millis,
    network::Testnet,
    report::SamplerRow,
    run::{Run, create_runtime},
    spec::{ORIGINATOR, RandomStream, Spec},
    strategy::Originator,
    strategy_options::Strategy,
    workload::Workload,
};

const MAX_CONCURRENT_REFRESHES: usize = 64;

/// Stands for the gossip of block headers, which reaches all nodes at once.
#[derive(Default)]
struct Chain {
    commitments: RwLock<HashSet<Commitment>>,
    validators: Mutex<Vec<Arc<CellValidator>>>,
}

struct Experiment<'a> {
    run: &'a SlotRun,
    net: Testnet,
    chain: Arc<Chain>,
}

impl SlotRun {
    /// Runs the experiment on a runtime of its own, which ends with it.
    pub fn run_experiment(&self) -> Result<SlotReport, Error> {
        let spec = self.build_spec()?;
        let _cache = spec.simulate.then(PeerCache::install_on_thread);
        create_runtime(&spec)?.block_on(async {
            Ok(match self.strategy {
                SlotStrategy::Gossipsub => gossip::run_slot(self, &spec).await,
                _ => Experiment::start(self, &spec).await?.run_slots().await,
            })
        })
    }
}

impl<'a> Experiment<'a> {
    async fn start(run: &'a SlotRun, spec: &Spec) -> Result<Self, Error> {
        let chain = Arc::<Chain>::default();
        let weak_chain = Arc::downgrade(&chain);
        let configure = move |index, config: &mut Config| {
            let chain = weak_chain.clone();
            let is_known = move |commitment: &Commitment| {
                index == ORIGINATOR
                    || chain
                        .upgrade()
                        .is_some_and(|chain| chain.commitments.read().contains(commitment))
            };
            // The validator of plain samples charges the cost that `--validator` selects.
            let cells =
                CellValidator::restricted(is_known).with_proof_model(config.validators[0].clone());
            let cells = Arc::new(cells);
            weak_chain.upgrade().inspect(|chain| chain.validators.lock().push(cells.clone()));
            config.validators.push(Arc::new(SegmentValidator(cells)));
        };
        Ok(Self {
            run,
            net: Testnet::start_with(spec, configure, &AtomicU64::new(0)).await?,
            chain,
        })
    }

    async fn run_slots(self) -> SlotReport {
        let start_traffic = self.read_traffic();
        let nodes = stream::iter(self.list_samplers()).map(|index| self.net.node(index));
        nodes
            .for_each_concurrent(MAX_CONCURRENT_REFRESHES, async |node| _ = node.refresh().await)
            .await;
        self.net.node(ORIGINATOR).warm_up(None).await;
        let maintenance = self.summarize_traffic(start_traffic);
        let recursive = (self.run.strategy == SlotStrategy::Recursive).then(|| {
            let workload =
                Workload { strategy: Strategy::Recursive, ..Workload::new_generated(1, 1) };
            Originator::install_strategy(
                &self.net,
                &Run::new(self.net.get_spec().clone(), workload),
                None,
            )
        });

        let start_traffic = self.read_traffic();
        for slot in 0..self.run.earlier_slots {
            self.run_slot(recursive.as_ref(), slot, 0.0).await;
        }
        let earlier_slots = self.summarize_traffic(start_traffic);

        crash_nodes(&self.net, self.run.network.crash_before, RandomStream::CrashBefore);
        let start_traffic = self.read_traffic();
        let (publish_ms, samplers) =
            self.run_slot(recursive.as_ref(), self.run.earlier_slots, self.run.withhold).await;
        SlotReport {
            publish_ms,
            earlier_slots_node_sent_mean: earlier_slots.node_sent_mean,
            maintenance_node_sent_mean: maintenance.node_sent_mean,
            ..SlotReport::new(
                samplers,
                self.net.collect_node_rows(),
                &self.subtract_traffic(start_traffic),
            )
        }
    }

    /// Returns the duration of the builder's put, and the samplers' results.
    async fn run_slot(
        &self,
        recursive: Option<&Originator>,
        slot: u8,
        withheld_share: f64,
    ) -> (Option<f64>, Vec<SamplerRow>) {
        let seed = self.run.network.seed.rotate_left(40) ^ u64::from(slot) << 32;
        let (block, start) =
            (Arc::new(Block::generate_block(self.run, withheld_share, seed)), Instant::now());
        let publish = async {
            let is_published = block.publish_block(self.net.node(ORIGINATOR), recursive).await;
            is_published.then(|| to_millis(start.elapsed()))
        };
        let sample = async {
            sleep(Duration::from_millis(self.run.header_delay_ms.into())).await;
            self.chain.commitments.write().extend(block.get_commitments());
            self.chain.validators.lock().iter().for_each(|validator| validator.announce_block());
            let (mut tasks, timeout) =
                (JoinSet::new(), SLOT_DURATION.saturating_sub(start.elapsed()));
            for index in self.list_samplers() {
                let (block, node, region) = (
                    block.clone(),
                    self.net.node(index),
                    self.net.hosts()[index].get_region_name(),
                );
                tasks.spawn(async move {
                    let (asked, found) =
                        block.sample_block(node, timeout, seed ^ index as u64).await;
                    let complete_ms = (found == asked).then(|| to_millis(start.elapsed()));
                    SamplerRow { slot: slot.into(), node: index, region, asked, found, complete_ms }
                });
            }
            tasks.join_all().await
        };
        let (publish_ms, mut rows) = tokio::join!(biased; publish, sample);
        sleep_until(start + SLOT_DURATION).await;
        rows.sort_by_key(|row| row.node);
        (publish_ms, rows)
    }

    fn list_samplers(&self) -> Vec<usize> {
        let hosts = self.net.hosts();
        (ORIGINATOR + 1..hosts.len()).filter(|index| hosts[*index].is_participant()).collect()
    }

    fn read_traffic(&self) -> Vec<NodeTraffic> {
        self.net.list_traffic_without_samplers()
    }

    fn subtract_traffic(&self, before: Vec<NodeTraffic>) -> Vec<NodeTraffic> {
        let pairs = self.read_traffic().into_iter().zip(before);
        pairs.map(|(after, before)| after.subtract_traffic(before)).collect()
    }

    fn summarize_traffic(&self, before: Vec<NodeTraffic>) -> SlotBytes {
        SlotBytes::new(&self.subtract_traffic(before), self.list_samplers().into_iter())
    }
}
