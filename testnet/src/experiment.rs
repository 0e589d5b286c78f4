//! Executes a run on discv5, or on its simulation: start a network, put, read back on another node,
//! and report.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use sha2::{Digest, Sha256};
use strew::{Bytes, Config, FILE_CHUNK, FileError, Key, Kind, Progress, SampleStore, file_samples};
use strew_sim::{NodeTraffic, compute_hash_cost};
use strew_wire::{
    PeerCache,
    clock::{Clock, from_unix},
};
use tokio::time::{Instant, sleep};

use crate::{
    error::Error,
    faults, floor,
    jobs::Watcher,
    meter::{Cost, MemoryMonitor, run_with_timeline, to_millis},
    network::Testnet,
    reading::{self, index_by_key, select_random_keys},
    report::{
        GetMetrics, Load, PutMetrics, RepairMetrics, Report, Rows, SamplerMetrics, Slot,
        WarmUpMetrics,
    },
    run::{Run, create_runtime},
    snapshot::StoreSnapshot,
    spec::{ORIGINATOR, READER, RandomStream},
    strategy::{Originator, PutAcknowledgement},
    strategy_options::Strategy,
    trace::{SampleTrace, TracedStore},
};

/// The wall time at which every simulation starts, so that a run depends only on its seed.
const SIMULATION_START_SECONDS: u64 = 1_800_000_000;

/// The number of nodes whose refreshes are measured for the maintenance traffic.
const MAINTENANCE_NODE_COUNT: usize = 4;

/// A node waits a random 75% to 100% of its interval between refreshes.
const MEAN_REFRESH_SHARE: f64 = 0.875;

/// Datagrams that are in flight when a run ends get this long to arrive, beyond two link queues.
const DRAIN_TIME: Duration = Duration::from_millis(500);

struct Experiment<'a> {
    run: &'a Run,
    net: Testnet,
    watcher: &'a Watcher,
    trace: Option<Arc<SampleTrace>>,
    warm: Option<WarmUpMetrics>,
    errors: Vec<String>,
    rows: Rows,
    /// The bytes sent and received during puts, by host index.
    put_traffic: Vec<NodeTraffic>,
    repair_bytes: Option<u64>,
}

/// The measurements of one put.
struct PutOutcome {
    metrics: PutMetrics,
    error: Option<String>,
    snapshot: StoreSnapshot,
    start: Instant,
    node_traffic: Vec<NodeTraffic>,
}

impl Run {
    /// Runs the experiment on a runtime of its own, which ends with it.
    pub fn run_experiment(&self, watcher: Watcher) -> Result<Report, Error> {
        self.check_settings()?;
        let (runtime, mut run) = (create_runtime(&self.network)?, self.clone());
        let _cache = run.network.simulate.then(PeerCache::install_on_thread);
        run.network.relay |= !run.network.simulate && run.outputs.needs_node_traffic();
        // As a task, the originator shares the workers instead of adding a thread.
        let task = runtime.spawn(async move {
            match run.workload.strategy {
                #[cfg(feature = "libp2p")]
                Strategy::Libp2p => crate::strategy::libp2p::run_experiment(&run, &watcher).await,
                _ => run_on_discv5(&run, &watcher).await,
            }
        });
        runtime.block_on(task).unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }
}

async fn run_on_discv5(run: &Run, watcher: &Watcher) -> Result<Report, Error> {
    let (started, node_count) = (Arc::new(AtomicU64::new(0)), run.network.nodes as u64);
    let counter = started.clone();
    watcher("starting nodes", Arc::new(move || (counter.load(Relaxed), node_count)));
    let trace = run.outputs.samples_csv.as_ref().map(|_| Arc::<SampleTrace>::default());
    let store_trace = trace.clone();
    let configure = move |host_index, config: &mut Config| {
        if let Some(trace) = store_trace.clone() {
            config.store = Arc::new(TracedStore { inner: config.store.clone(), host_index, trace });
        }
    };
    let clock = match run.network.simulate {
        true => Clock::start_at(from_unix(SIMULATION_START_SECONDS)),
        false => Clock::start(),
    };
    let net = Testnet::start_on_clock(&run.network, Arc::new(configure), clock, &started).await?;
    let (warm, errors, rows, put_traffic) = Default::default();
    let mut experiment = Experiment {
        run,
        net,
        watcher,
        trace,
        warm,
        errors,
        rows,
        put_traffic,
        repair_bytes: None,
    };
    let (key, slots) = match &run.workload.file {
        Some(path) if run.workload.strategy == Strategy::Iterative => {
            experiment.run_file(path).await?
        }
        _ => (None, experiment.run_slots().await?),
    };
    Ok(experiment.build_report(key, slots).await)
}

impl Experiment<'_> {
    async fn run_slots(&mut self) -> Result<Vec<Slot>, Error> {
        let Run { workload, network, .. } = self.run;
        let mut values = workload.generate_values(network.seed, 0).await?;
        let mut samples = index_by_key(&values);
        // The first traffic through discv5 makes it allocate its queues. With the floor first, no
        // strategy is charged for that.
        let mut floor_ms =
            self.measure_floor(|| samples.iter().map(|(k, v)| (*k, v.len())).collect()).await?;
        // The last sample of a file is its root.
        let originator =
            self.prepare_put(values.last().map(|v| Key::new(Kind::CONTENT, v))).await?;
        let live_hosts =
            (READER + 1..self.net.hosts().len()).filter(|i| self.net.hosts()[*i].is_participant());
        let samplers = Vec::from_iter(live_hosts.take(workload.samplers));
        self.net.set_samplers(&samplers);

        let (mut slots, start) = (Vec::new(), Instant::now());
        for slot in 0..workload.slots.get() {
            if slot > 0 {
                values = workload.generate_values(network.seed, slot).await?;
                samples = index_by_key(&values);
            }
            workload.wait_for_slot(start, slot).await;
            let seed = network.seed.wrapping_add(slot.into());
            let (progress, payload_bytes) =
                (self.begin_stage("putting"), values.iter().map(Bytes::len).sum());
            let put = originator.put_values(&values, workload.batch, progress);
            let sampling = async {
                let (before, start) = (self.net.get_sampler_traffic(), Instant::now());
                let rows =
                    reading::run_samplers(&self.net, &samplers, workload, &samples, slot, seed)
                        .await;
                (
                    rows,
                    Cost::from_traffic_delta(
                        before,
                        self.net.get_sampler_traffic(),
                        start.elapsed(),
                    ),
                )
            };
            let (outcome, (sampler_rows, sampler_cost)) = tokio::join!(biased; self.observe_put(put, payload_bytes, |key| samples.contains_key(key)), sampling);
            let (mut put, _) = self.record_put(outcome, slot, samples.keys().copied());
            (put.floor_ms, put.samples) = (floor_ms.take(), values.len() as u64);
            let samplers =
                (!samplers.is_empty()).then(|| SamplerMetrics::new(&sampler_rows, sampler_cost));
            self.rows.samplers.extend(sampler_rows);

            let reader = self.apply_post_put_faults().await?;
            let (keys, progress) = (
                select_random_keys(samples.keys(), workload.sample, seed),
                self.begin_stage("reading back"),
            );
            let is_expected = |key: &Key, value: &Bytes| samples[key] == *value;
            let get = reading::read_samples(
                &self.net,
                reader,
                &keys,
                values[0].len(),
                is_expected,
                progress,
            )
            .await;
            slots.push(self.check_slot(Slot { put, get, samplers }));
        }
        Ok(slots)
    }

    async fn run_file(&mut self, path: &Path) -> Result<(Option<Key>, Vec<Slot>), Error> {
        let Run { workload, network, .. } = self.run;
        // One read, so that a file that changes meanwhile or a pipe gives one consistent input.
        let content = workload.read_file(path).await?;
        let (digest, values) = (Sha256::digest(&content).into(), strew::cut_file(&content));
        let sizes: BTreeMap<_, _> =
            values.iter().map(|v| (Key::new(Kind::CONTENT, v), v.len())).collect();
        let floor_ms = self.measure_floor(|| sizes.clone()).await?;
        self.prepare_put(values.last().map(|root| Key::new(Kind::CONTENT, root))).await?;
        drop(values);

        let (mut options, mut stored_file) = (workload.build_put_options(), None);
        options.progress = self.begin_stage("putting");
        let put = async {
            match self.net.node(ORIGINATOR).put_file(&content[..], &options).await {
                Ok(file) => (stored_file.insert(file).copies, None),
                Err(FileError::Put(error)) => (error.copies() as u64, Some(error.to_string())),
                Err(error) => (0, Some(error.to_string())),
            }
        };
        let outcome = self.observe_put(put, content.len(), |_| true).await;
        let (mut put, snapshot) = self.record_put(outcome, 0, sizes.keys().copied());
        (put.floor_ms, put.samples) = (floor_ms, file_samples(content.len() as u64));

        let reader = self.apply_post_put_faults().await?;
        let progress = self.begin_stage("reading back");
        let get = match (stored_file, workload.sample) {
            (None, _) => GetMetrics { asked: put.samples, ..GetMetrics::default() },
            (Some(file), None) => {
                let (get, error) =
                    reading::read_file(&self.net, reader, file.key, digest, put.samples, progress)
                        .await;
                self.errors.extend(error.map(|error| format!("get: {error}")));
                get
            }
            (Some(_), count) => {
                let keys = select_random_keys(snapshot.0.keys(), count, network.seed);
                let is_expected = |key: &Key, value: &Bytes| Key::new(Kind::CONTENT, value) == *key;
                reading::read_samples(&self.net, reader, &keys, FILE_CHUNK, is_expected, progress)
                    .await
            }
        };
        Ok((
            stored_file.map(|file| file.key),
            vec![self.check_slot(Slot { put, get, samplers: None })],
        ))
    }

    async fn measure_floor(
        &self,
        list_sizes: impl FnOnce() -> BTreeMap<Key, usize>,
    ) -> Result<Option<f64>, Error> {
        if self.run.workload.skip_floor {
            return Ok(None);
        }
        self.begin_stage("measuring the floor");
        Ok(floor::measure_floor(&self.net, self.run, &list_sizes()).await?.map(to_millis))
    }

    /// Adds the Sybils next to `target`, warms up, and applies `--crash-before`.
    async fn prepare_put(&mut self, target: Option<Key>) -> Result<Originator, Error> {
        let Run { workload, network, .. } = self.run;
        if let Some(key) = target.filter(|_| network.sybils > 0) {
            self.begin_stage("adding Sybils");
            faults::add_sybils(&mut self.net, key).await?;
        }
        let originator = if workload.warm {
            let values = match workload.strategy {
                Strategy::Iterative => Vec::new(),
                _ => workload.generate_all_values(network.seed).await?,
            };
            self.begin_stage("warming up");
            if workload.strategy == Strategy::Iterative && workload.get_sample_replicas().get() > 1
            {
                self.net.connect_neighbours().await;
            }
            let warm_up =
                Originator::install_warm_strategy(&self.net, self.run, self.trace.clone(), &values);
            let ((originator, known, open), cost) = self.net.measure_cost(warm_up).await;
            self.warm =
                Some(WarmUpMetrics { cost, known, open, maintenance_bytes_per_node_hour: None });
            originator
        } else {
            Originator::install_strategy(&self.net, self.run, self.trace.clone())
        };
        faults::crash_nodes(&self.net, network.crash_before, RandomStream::CrashBefore);
        Ok(originator)
    }

    async fn apply_post_put_faults(&mut self) -> Result<usize, Error> {
        self.begin_stage("applying faults");
        let reader;
        (reader, self.repair_bytes) = faults::apply_post_put_faults(&mut self.net).await?;
        Ok(reader)
    }

    /// Measures `put`, and takes a snapshot of the stored keys for which `is_put_key` is true.
    async fn observe_put(
        &self,
        put: impl Future<Output = PutAcknowledgement>,
        payload_bytes: usize,
        is_put_key: impl Fn(&Key) -> bool,
    ) -> PutOutcome {
        let (net, hosts) = (&self.net, self.net.hosts());
        let stores = Vec::from_iter(hosts.iter().map(|host| host.get_store().clone()));
        let count_copies = move || stores.iter().map(|store| store.usage().samples).sum();
        let count_stored_bytes = || hosts.iter().map(|host| host.count_stored_bytes()).sum::<u64>();
        let read_traffic = || net.list_traffic_without_samplers();
        let memory = (!self.run.network.simulate).then(MemoryMonitor::start);
        let (traffic_before, stored_before) = (read_traffic(), count_stored_bytes());
        let (sampling_before, start) = (net.get_sampler_traffic(), Instant::now());
        let hash_and_put = async {
            if let Some(endpoint) = hosts[ORIGINATOR].get_endpoint() {
                endpoint.consume_cpu(compute_hash_cost(payload_bytes)).await;
            }
            put.await
        };
        let measured_put = async {
            let (acked, cost) = net.measure_cost(hash_and_put).await;
            (
                acked,
                cost.subtract_traffic(Cost::from_traffic_delta(
                    sampling_before,
                    net.get_sampler_traffic(),
                    Duration::ZERO,
                )),
            )
        };
        let (((acked_copies, error), cost), timeline) =
            run_with_timeline(measured_put, count_copies).await;

        let subtract = |(after, before): (NodeTraffic, NodeTraffic)| after.subtract_traffic(before);
        let node_traffic =
            Vec::from_iter(read_traffic().into_iter().zip(traffic_before).map(subtract));
        let memory_bytes = memory.map(|memory| payload_bytes as u64 + memory.finish_measurement());
        let get_load =
            |index: usize| node_traffic[index].sent_bytes + node_traffic[index].received_bytes;
        let others = (ORIGINATOR + 1..hosts.len()).filter(|index| hosts[*index].is_participant());
        let mut snapshot = StoreSnapshot::from_testnet(net);
        snapshot.0.retain(|key, _| is_put_key(key));
        let metrics = PutMetrics {
            cost,
            floor_ms: None,
            samples: 0,
            payload_bytes: payload_bytes as u64,
            origin_sent_bytes: node_traffic[ORIGINATOR].sent_bytes,
            acked_copies,
            stored_copies: snapshot.count_replicas() as u64,
            stored_bytes: count_stored_bytes().saturating_sub(stored_before),
            on_closest: snapshot.compute_closest_share(
                net,
                self.run
                    .workload
                    .file
                    .is_none()
                    .then(|| usize::from(self.run.workload.replicas.get())),
            ),
            memory_bytes,
            timeline,
            load: Load::new(get_load(ORIGINATOR), others.map(get_load).collect())
                .filter(|_| net.has_link_model()),
        };
        PutOutcome { metrics, error, snapshot, start, node_traffic }
    }

    fn record_put(
        &mut self,
        outcome: PutOutcome,
        slot: u16,
        keys: impl Iterator<Item = Key>,
    ) -> (PutMetrics, StoreSnapshot) {
        self.errors.extend(outcome.error.map(|error| format!("put: {error}")));
        self.put_traffic.resize(outcome.node_traffic.len(), NodeTraffic::default());
        for (total, traffic) in self.put_traffic.iter_mut().zip(outcome.node_traffic) {
            total.add_traffic(traffic);
        }
        if let Some(trace) = &self.trace {
            let replicas = self.run.workload.get_sample_replicas().get().into();
            self.rows.samples.extend(trace.take_rows(keys, slot, replicas, outcome.start));
        }
        (outcome.metrics, outcome.snapshot)
    }

    /// Records an error if the reader or a sampler is missing samples.
    fn check_slot(&mut self, slot: Slot) -> Slot {
        self.errors.extend(reading::describe_missing_samples(&slot.get));
        let incomplete =
            slot.samplers.as_ref().map(|s| s.count - s.complete).filter(|count| *count > 0);
        self.errors.extend(incomplete.map(|count| format!("{count} samplers lack samples")));
        slot
    }

    async fn build_report(mut self, key: Option<Key>, slots: Vec<Slot>) -> Report {
        let network = &self.run.network;
        if network.simulate || self.run.outputs.csv.is_some() {
            let path_delay = network.get_conditions().latency + network.get_conditions().jitter;
            sleep(DRAIN_TIME + 4 * path_delay + 2 * network.get_queue_delay()).await;
        }
        if self.net.has_link_model() {
            self.rows.nodes = self.net.collect_node_rows();
            for (row, traffic) in self.rows.nodes.iter_mut().zip(&self.put_traffic) {
                (row.put_sent_bytes, row.put_received_bytes) =
                    (traffic.sent_bytes, traffic.received_bytes);
            }
        }
        if let Some(warm) = self.warm {
            self.begin_stage("measuring maintenance");
            let maintenance_bytes_per_node_hour = measure_maintenance(&self.net).await;
            self.warm = Some(WarmUpMetrics { maintenance_bytes_per_node_hour, ..warm });
        }
        let repair = network.churn_hours.zip(self.repair_bytes).map(|(hours, bytes)| {
            let byte_hours = slots[0].put.stored_bytes as f64 * hours;
            RepairMetrics { bytes, bytes_per_stored_byte_hour: bytes as f64 / byte_hours.max(1.0) }
        });
        Report {
            repair,
            key: key.map(|key| key.to_string()),
            rows: self.rows,
            ..self.run.create_report(self.warm, slots, self.errors)
        }
    }

    fn begin_stage(&self, name: &'static str) -> Progress {
        let progress = Progress::default();
        let gauge = progress.clone();
        (self.watcher)(name, Arc::new(move || (gauge.done(), gauge.total())));
        progress
    }
}

/// Measures the bytes that a node sends in an hour of refreshes. All nodes refresh at the same
/// rate, so each sends as many bytes as its own refreshes send and receive. The second refresh is
/// measured, since the first also opens connections.
async fn measure_maintenance(net: &Testnet) -> Option<u64> {
    let hosts = (READER..net.hosts().len()).filter(|index| net.hosts()[*index].is_participant());
    let (mut byte_count, mut refresh_count) = (0, 0u32);
    for index in Vec::from_iter(hosts.take(MAINTENANCE_NODE_COUNT)) {
        net.node(index).refresh().await;
        let before = net.get_node_traffic(index);
        net.node(index).refresh().await;
        let after = net.get_node_traffic(index);
        byte_count +=
            after.sent_bytes + after.received_bytes - before.sent_bytes - before.received_bytes;
        refresh_count += 1;
    }
    let interval = Config::default().refresh?.mul_f64(MEAN_REFRESH_SHARE);
    let bytes_per_refresh = byte_count.checked_div(refresh_count.into())?;
    Some((bytes_per_refresh as f64 * Duration::from_hours(1).div_duration_f64(interval)) as u64)
}
