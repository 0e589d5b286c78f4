//! Byzantine nodes and overload.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use clap::ValueEnum;
use futures::future::join_all;
use strew::{Budgets, Bytes, GetOptions, Key, Kind, MemoryStore, Shortfall, republish::Rate};
use strew_testnet::{ByzantineMode, Spec, Testnet, samples};
use strew_wire::{
    Protocol,
    budget::REQUEST_CHUNK,
    message::{Answer, Octets, Request, Samples, Value, Verdict, list},
    packet::{Frame, Push, Reply},
};
use tokio::time::{Duration, Instant, sleep};

use crate::harness::{
    assert_on_closest, assert_readable, create_put_options, expect_incomplete, start_configured,
    start_simulated,
};

/// Puts and reads `count` samples, and asserts that no wrong value is returned. Returns the
/// readable share and the requests per replica.
async fn measure_with_byzantine_nodes(spec: Spec, count: usize, replicas: u16) -> (f64, u64) {
    let (net, values) = (Testnet::start(&spec).await.unwrap(), samples(count, 560, spec.seed));
    let keys = Vec::from_iter(values.iter().map(|value| Key::new(Kind::CONTENT, value)));
    let (put, cost) =
        net.measure_cost(net.node(0).put(values.clone(), &create_put_options(replicas))).await;
    assert!(put.is_ok() && cost.ms < 120_000.0, "{spec:?}: {:?} {cost:?}", put.err());
    let results = net.node(1).get(keys, &GetOptions::default()).await.unwrap();
    assert!(
        results
            .iter()
            .zip(&values)
            .all(|(result, value)| result.value().is_none_or(|actual| actual == value))
    );
    let found = results.iter().filter(|result| result.value().is_some()).count();
    (found as f64 / count as f64, net.get_traffic().requests / (count as u64 * u64::from(replicas)))
}

#[tokio::test(start_paused = true)]
async fn file_is_readable_when_nodes_discard_acknowledged_samples() {
    let content = samples(1, 1_000_000, 1).remove(0);
    for mode in [ByzantineMode::Discard, ByzantineMode::Late] {
        // For about one shard in 11, both closest nodes are Byzantine.
        let spec = Spec { liars: 0.3, lie: Some(mode), ..Spec::simulated(100, 1) };
        let net = Testnet::start(&spec).await.unwrap();
        let file = net.node(0).put_file(&content[..], &create_put_options(3)).await.unwrap();
        let mut read = Vec::new();
        net.node(1).get_file(file.key, &mut read, &GetOptions::default()).await.unwrap();
        assert!(read == content && file.copies < 3 * strew::file_samples(1_000_000), "{mode:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn three_replicas_tolerate_10_percent_byzantine_nodes_and_eight_tolerate_30() {
    for (liars, replicas) in [(0.1, 3), (0.3, 8)] {
        let (readable, requests) =
            measure_with_byzantine_nodes(Spec { liars, ..Spec::simulated(500, 1) }, 2000, replicas)
                .await;
        assert!(readable >= 0.995 && requests < 10, "{liars}: {readable}, {requests}");
    }
}

#[tokio::test(start_paused = true)]
async fn lookup_terminates_and_samples_are_readable_in_every_byzantine_mode() {
    for lie in ByzantineMode::value_variants() {
        let spec = Spec { liars: 0.3, lie: Some(*lie), ..Spec::simulated(200, 2) };
        let (readable, requests) = measure_with_byzantine_nodes(spec, 200, 8).await;
        assert!(readable >= 0.995 && requests < 20, "{lie:?}: {readable}, {requests}");
    }
}

#[tokio::test(start_paused = true)]
async fn sender_over_budget_backs_off_and_completes() {
    let sender = Rate { per_second: 100_000.0, burst: 50_000 };
    let net = start_configured(&Spec::simulated(3, 1), move |_, config| {
        config.budgets = Budgets { sender, ..Budgets::default() }
    })
    .await;
    let values = samples(1000, 1000, 1);
    let (report, cost) =
        net.measure_cost(net.node(0).put(values.clone(), &create_put_options(3))).await;
    assert_on_closest(&net, &report.unwrap(), 3);
    assert!((9_000.0..15_000.0).contains(&cost.ms), "{cost:?}");
}

#[tokio::test(start_paused = true)]
async fn one_sender_is_limited_to_80_percent_of_store() {
    let net = start_configured(&Spec::simulated(3, 1), |_, config| {
        config.store = Arc::new(MemoryStore::new(20 << 20))
    })
    .await;
    let report =
        expect_incomplete(net.node(0).put(samples(250, 100_000, 1), &create_put_options(3)).await);
    assert!(report.shortfalls().all(|(_, reason)| reason == Shortfall::Full));
    assert!((15 << 20..17 << 20).contains(&net.node(2).usage().bytes), "{:?}", net.node(2).usage());
    net.node(1).put(samples(10, 100_000, 2), &create_put_options(3)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn node_rejects_distant_keys_even_when_among_is_zero() {
    let net = start_simulated(800, 1).await;
    let (unlisted_transport, target) =
        (net.create_unlisted_transport().await.unwrap(), net.hosts()[0].record().clone());
    let mut stored_prefix_lengths = Vec::new();
    for value in (0..=u8::MAX).map(|byte| Bytes::from(vec![byte])) {
        let (key, values) = (Key::new(Kind::CONTENT, &value), list(Value::new(value)));
        let request = Request::Samples(Samples {
            kind: Kind::CONTENT,
            among: 0,
            lease: 60,
            hints: Default::default(),
            values,
        });
        let frame = Frame::Push(Push {
            id: 0,
            index: 0,
            total: 1,
            chunk: Octets::new(request.encode()).unwrap(),
        });
        let reply = Reply::decode(
            &unlisted_transport.request(&target, Protocol::Frames, frame.encode()).await.unwrap(),
        );
        let Some(Reply::Slice(part)) = reply else { panic!("{reply:?}") };
        let Some(Answer::Ack(ack)) = Answer::decode(&part.chunk) else { panic!() };
        stored_prefix_lengths
            .extend(ack.verdicts().eq([Verdict::Stored]).then(|| key.shared_bits(target.id())));
    }
    assert!(
        !stored_prefix_lengths.is_empty()
            && stored_prefix_lengths.iter().all(|shared| *shared >= 2),
        "{stored_prefix_lengths:?}"
    );
}

/// Each of `senders` starts `messages` requests of 1 MiB, and keeps them open without completing
/// them. Returns the number of requests that the target still buffers.
async fn flood_with_partial_requests(senders: usize, messages: u32) -> usize {
    let (net, admitted) = (start_simulated(2, 1).await, Arc::new(AtomicUsize::new(0)));
    let target = net.hosts()[1].record().clone();
    let flood = async |_| {
        let unlisted_transport = net.create_unlisted_transport().await.unwrap();
        unlisted_transport.request(&target, Protocol::Frames, vec![1]).await.unwrap();
        for round in 0..4 {
            let chunk = Octets::new(vec![0; REQUEST_CHUNK]).unwrap();
            let push = |id| {
                Frame::Push(Push { id, index: round, total: 900, chunk: chunk.clone() }).encode()
            };
            let replies = join_all(
                (0..messages)
                    .map(|id| unlisted_transport.request(&target, Protocol::Frames, push(id))),
            )
            .await;
            let is_buffered = |reply: &&Result<Vec<u8>, _>| {
                matches!(Reply::decode(reply.as_ref().unwrap()), Some(Reply::Received(_)))
            };
            admitted.fetch_add(
                replies.iter().filter(is_buffered).count() * usize::from(round == 3),
                Relaxed,
            );
            sleep(Duration::from_millis(900)).await;
        }
    };
    let honest = async {
        sleep(Duration::from_millis(1500)).await;
        let (start, values) = (Instant::now(), samples(100, 1000, 1));
        let report = net.node(0).put(values.clone(), &create_put_options(2)).await.unwrap();
        assert!(start.elapsed() < Duration::from_secs(1), "{:?}", start.elapsed());
        assert_readable(&net.node(1), &report, &values).await;
    };
    tokio::join!(join_all((0..senders).map(flood)), honest);
    admitted.load(Relaxed)
}

#[tokio::test(start_paused = true)]
async fn partial_request_flood_uses_bounded_memory_and_does_not_delay_puts() {
    assert!((32..=64).contains(&flood_with_partial_requests(500, 1).await));
    assert_eq!(flood_with_partial_requests(1, 500).await, 8);
}

#[tokio::test(start_paused = true)]
async fn puts_from_500_senders_to_one_node_all_complete() {
    let net =
        start_configured(&Spec::simulated(501, 1), |index, config| config.client_only = index > 0)
            .await;
    let put = async |index: usize| {
        let node = net.node(index);
        node.add_peers([net.hosts()[0].record().clone()]);
        node.put(samples(20, 1000, index as u64), &create_put_options(1)).await.unwrap()
    };
    join_all((1..=500).map(put)).await;
    assert_eq!(net.node(0).usage().samples, 10_000);
}
