//! Microbenchmarks of the codec, the view, the lookup and the scheduler.

use std::{hint::black_box, time::SystemTime};

use criterion::{BatchSize, Criterion, Throughput, criterion_group, criterion_main};
use rand::{SeedableRng, rngs::StdRng};
use strew::{
    Config, Key, Kind, Node, NodeId, PutOptions,
    republish::{RepublishScheduler, STEADY_STATE_MAX, Settings},
};
use strew_testnet::{Spec, Testnet, samples};
use strew_wire::message::{Request, Samples, Value, list};
use tokio::runtime::{Builder, Runtime};

fn start_network() -> (Runtime, Testnet) {
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let net = runtime.block_on(Testnet::start(&Spec::simulated(1000, 1))).unwrap();
    (runtime, net)
}

fn bench_codec(criterion: &mut Criterion) {
    let values = list(samples(32, 560, 1).into_iter().filter_map(Value::new));
    let request = Request::Samples(Samples {
        kind: Kind::CONTENT,
        among: 3,
        lease: 60,
        hints: Default::default(),
        values,
    });
    let (bytes, mut group) = (request.encode(), criterion.benchmark_group("codec"));
    group.throughput(Throughput::Bytes(bytes.len() as u64));
    group.bench_function("encode a run", |b| b.iter(|| black_box(&request).encode()));
    group.bench_function("decode a run", |b| b.iter(|| Request::decode(black_box(&bytes))));
}

fn bench_view(criterion: &mut Criterion) {
    let (runtime, net) = start_network();
    let (_context, peers) =
        (runtime.enter(), Vec::from_iter(net.hosts().iter().map(|host| host.record().clone())));
    let transport = runtime.block_on(net.create_unlisted_transport()).unwrap();
    let node = Node::new(transport, Config { refresh: None, ..Config::default() }).unwrap();
    criterion.bench_function("view/learn and forget 1,000 peers", |b| {
        b.iter(|| {
            assert_eq!(node.add_peers(peers.iter().cloned()), peers.len());
            peers.iter().for_each(|peer| node.remove_peer(peer.id()));
        });
    });
}

/// Includes the link and the receivers, but not discv5.
fn bench_lookup(criterion: &mut Criterion) {
    let (runtime, net) = start_network();
    let (node, values) = (runtime.block_on(async { net.node(0) }), samples(10_000, 16, 1));
    runtime.block_on(node.warm_up(None));
    criterion.bench_function("lookup/put 10,000 samples on 1,000 nodes", |b| {
        b.iter(|| {
            runtime.block_on(node.put(values.iter().cloned(), &PutOptions::default())).unwrap()
        });
    });
}

fn bench_scheduler(criterion: &mut Criterion) {
    let keys =
        Vec::from_iter((0..100_000u32).map(|index| Key::new(Kind::CONTENT, &index.to_le_bytes())));
    let (start, receivers) = (SystemTime::now(), |key: &Key| vec![NodeId([key.0[0]; 32])]);
    let cycle = |(mut scheduler, mut rng): (RepublishScheduler, StdRng)| {
        scheduler.seed(keys.clone(), start, &mut rng, receivers);
        assert_eq!(
            scheduler.drain(start + STEADY_STATE_MAX, &mut rng, |_| true, receivers).len(),
            keys.len()
        );
    };
    let create_scheduler =
        || (RepublishScheduler::new(Settings::default()).unwrap(), StdRng::seed_from_u64(1));
    criterion.bench_function("scheduler/seed and drain 100,000 records", |b| {
        b.iter_batched(create_scheduler, cycle, BatchSize::LargeInput)
    });
}

criterion_group!(name = benches; config = Criterion::default().sample_size(10); targets = bench_codec, bench_view, bench_lookup, bench_scheduler);
criterion_main!(benches);
