use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use proptest::{prelude::*, test_runner::RngSeed};
use strew::{
    Bytes, GetOptions, Grouping, Key, KeysMode, Kind, MAX_VALUE, MemoryStore, Peer, PutError,
    PutOptions, Retrieval, Shortfall, Style,
};
use strew_testnet::{Spec, StoreSnapshot, samples};
use strew_wire::message::{Answer, Request, Verdict, positions};
use tokio::time::{Instant, sleep, timeout};

use crate::harness::*;

#[tokio::test(start_paused = true)]
async fn put_exchanges_keys_closer_nodes_store_and_samples_in_order() {
    let net =
        start_configured(&Spec::simulated(3, 1), |index, config| config.client_only = index == 0)
            .await;
    let (originator, next_hop, owner) =
        (net.node(0), net.hosts()[1].get_id(), net.hosts()[2].get_id());
    originator.remove_peer(&owner);
    let compute_key = |value: &Bytes| Key::new(Kind::CONTENT, value);
    let value = samples(64, 560, 1)
        .into_iter()
        .find(|v| net.find_closest(&compute_key(v), 1) == [2])
        .unwrap();
    let (key, captured) = (compute_key(&value), capture_messages(&net));
    originator
        .put([value.clone()], &PutOptions { keys: KeysMode::Always, ..create_put_options(1) })
        .await
        .unwrap();

    let captured = captured.lock();
    let [
        CapturedMessage::Request(first, Request::Keys(keys)),
        CapturedMessage::Response(_, Answer::CloserNodes(closer)),
        CapturedMessage::Request(second, Request::Keys(keys_again)),
        CapturedMessage::Response(_, Answer::Directions(directions)),
        CapturedMessage::Request(third, Request::Samples(sent)),
        CapturedMessage::Response(acknowledger, Answer::Ack(ack)),
    ] = &captured[..]
    else {
        panic!("{captured:#?}");
    };
    assert_eq!([*first, *second, *third, *acknowledger], [next_hop, owner, owner, owner]);
    assert_eq!((&keys.keys[..], &keys_again.keys[..]), (&[key][..], &[key][..]));
    let returned_ids: Vec<_> =
        closer.records.iter().map(|r| *Peer::parse(r).unwrap().id()).collect();
    assert_eq!(returned_ids, [owner]);
    assert!(positions(&directions.store.wanted).eq([0]) && directions.closer.records.is_empty());
    assert!(sent.values.iter().map(|sent| &**sent).eq([&value]));
    assert!(ack.verdicts().eq([Verdict::Stored]));
    assert_eq!(net.get_traffic().requests, 3);
}

#[tokio::test(start_paused = true)]
async fn first_batches_match_grouping() {
    for grouping in [Grouping::Distance, Grouping::Bucket] {
        let net = start_simulated(400, 1).await;
        let (node, captured) = (net.node(0), capture_messages(&net));
        let (local_id, known) = (net.hosts()[0].get_id(), node.peers());
        let options = PutOptions { grouping, keys: KeysMode::Always, ..create_put_options(1) };
        _ = timeout(RTT * 19 / 10, node.put(samples(30, 100, 1), &options)).await;
        let (mut key_count, mut buckets) = (0, Vec::new());
        for captured in captured.lock().iter() {
            let CapturedMessage::Request(to, Request::Keys(keys)) = captured else { continue };
            key_count += keys.keys.len();
            buckets.push(local_id.key().shared_bits(to));
            for key in &keys.keys {
                let nearest =
                    known.iter().map(|info| info.peer.id()).min_by_key(|id| key.distance(id));
                match grouping {
                    Grouping::Distance => assert_eq!(Some(to), nearest),
                    Grouping::Bucket => {
                        assert_eq!(key.shared_bits(&local_id), local_id.key().shared_bits(to))
                    }
                }
            }
        }
        assert_eq!(key_count, 30);
        buckets.sort();
        assert_eq!(buckets.windows(2).all(|pair| pair[0] != pair[1]), grouping == Grouping::Bucket);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 120, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 0, ..ProptestConfig::default()
    })]

    #[test]
    fn lookup_matches_brute_force_sort(
        seed: u64,
        nodes in prop_oneof![2..12usize, 12..400usize],
        replicas in prop_oneof![1..4usize, 4..30usize],
        count in 1..60usize,
        size in prop_oneof![8..700usize, 700..6000usize],
        grouping in prop::sample::select(&[Grouping::Distance, Grouping::Bucket]),
        keys in prop::sample::select(&[KeysMode::Auto, KeysMode::Always]),
        answers in prop::sample::select(&[Style::Full, Style::Series, Style::Enrs]),
        dead in prop::sample::select(&[0.0, 0.0, 0.2]),
        warm: bool,
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build()?;
        runtime.block_on(async {
            let net = start_configured(&Spec { dead, ..Spec::simulated(nodes, seed) }, |_, _| ()).await;
            let replicas = replicas.min(net.hosts().iter().filter(|host| host.is_participant()).count());
            if warm {
                net.node(0).warm_up(None).await;
            }
            let values = samples(count, size, seed);
            let options = PutOptions { grouping, keys, answers, ..create_put_options(replicas as u16) };
            let report = net.node(0).put(values.clone(), &options).await.unwrap();
            assert_on_closest(&net, &report, replicas);
            assert_report_matches_stores(&net, &report);
            assert_eq!((options.progress.done(), options.progress.total()), (count as u64, count as u64));
            assert_readable(&net.node(1), &report, &values).await;
        });
    }
}

#[tokio::test(start_paused = true)]
async fn put_stores_on_node_that_joined_after_warm_up() {
    let mut net = start_simulated(200, 1).await;
    assert_eq!(net.node(0).warm_up(None).await.open, 199);
    let late_index = net.join_new_host(5).await.unwrap();
    sleep(Duration::from_secs(1)).await;
    let late_id = net.hosts()[late_index].get_id();
    net.node(0).remove_peer(&late_id);
    let report = net.node(0).put(samples(2000, 100, 1), &create_put_options(3)).await.unwrap();
    assert!(
        report.samples.iter().any(|sample| sample.copies().iter().any(|copy| copy.node == late_id))
    );
    assert_on_closest(&net, &report, 3);
    assert_report_matches_stores(&net, &report);
}

#[tokio::test(start_paused = true)]
async fn put_uses_next_closest_for_nodes_stopped_after_warm_up() {
    let net = start_simulated(300, 2).await;
    net.node(0).warm_up(None).await;
    (240..300).for_each(|host| net.stop_host(host));
    let report = net.node(0).put(samples(1000, 560, 1), &create_put_options(3)).await.unwrap();
    assert_on_closest(&net, &report, 3);
    assert_report_matches_stores(&net, &report);
}

#[tokio::test(start_paused = true)]
async fn put_uses_next_closest_for_full_or_refusing_nodes() {
    let net = start_configured(&Spec::simulated(90, 1), |index, config| match index % 6 {
        2 => config.store = Arc::new(MemoryStore::new(0)),
        3 => config.admit = Some(Arc::new(|_| false)),
        4 => config.validators.clear(),
        _ => {}
    })
    .await;
    let values = samples(200, 560, 1);
    let report = net.node(0).put(values.clone(), &create_put_options(2)).await.unwrap();
    assert_report_matches_stores(&net, &report);
    for (key, holders) in StoreSnapshot::from_testnet(&net).0 {
        let mut accepting_hosts = net.find_closest(&key, 90);
        accepting_hosts.retain(|index| !(2..=4).contains(&(index % 6)));
        assert!(
            holders.len() == 2 && holders.iter().all(|host| accepting_hosts[..2].contains(host))
        );
    }
    assert_readable(&net.node(1), &report, &values).await;
}

#[tokio::test(start_paused = true)]
async fn full_store_retains_acknowledged_samples() {
    let capacity = 10 * (100 + MemoryStore::OVERHEAD);
    let net = start_configured(&Spec::simulated(4, 1), move |_, config| {
        config.store = Arc::new(MemoryStore::new(capacity))
    })
    .await;
    let options = PutOptions { lease: Duration::from_secs(60), ..create_put_options(1) };
    let report = expect_incomplete(net.node(0).put(samples(50, 100, 1), &options).await);
    assert_eq!(report.copies(), 40);
    assert!(report.shortfalls().map(|(_, reason)| reason).eq([Shortfall::Full; 10]));
    let results = net.node(1).get(report.keys(), &GetOptions::default()).await.unwrap();
    assert!(
        results
            .iter()
            .zip(&report.samples)
            .all(|(result, put)| result.value().is_some() == put.shortfall().is_none())
    );
    sleep(Duration::from_secs(80)).await;
    net.node(0).put(samples(40, 100, 2), &options).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn invalid_sample_does_not_fail_rest_of_batch() {
    let net = start_configured(&Spec::simulated(40, 1), |_, config| {
        config.validators.push(Arc::new(NamedValidator { accepts_all: false }))
    })
    .await;
    let mut values: Vec<Bytes> =
        ["a=bad", "no name", "c=soon", "a=good", "d=good", "d=good"].map(Bytes::from).into();
    values.push([b"e=", &[0; MAX_VALUE - 1][..]].concat().into());
    let report = expect_incomplete(
        net.node(0).put(values, &PutOptions { kind: NAMED_KIND, ..create_put_options(2) }).await,
    );
    use Shortfall::*;
    assert!(report.shortfalls().eq([(0, Invalid), (1, Invalid), (2, Unverified), (6, TooLarge)]));
    assert_eq!((report.copies(), StoreSnapshot::from_testnet(&net).count_replicas()), (4, 4));
    assert_eq!(report.samples[4], report.samples[5]);
    let options = GetOptions { kind: NAMED_KIND, ..GetOptions::default() };
    let results = net
        .node(1)
        .get([Key::new(NAMED_KIND, b"a"), Key::new(NAMED_KIND, b"c")], &options)
        .await
        .unwrap();
    assert_eq!(results, [Retrieval::Found("a=good".into()), Retrieval::NotThere]);
}

#[tokio::test(start_paused = true)]
async fn put_fails_with_too_few_replicas_or_no_peers() {
    let net = start_simulated(2, 1).await;
    let node = net.node(0);
    let report = expect_incomplete(node.put(["one"], &create_put_options(3)).await);
    assert_eq!((report.copies(), report.samples[0].shortfall()), (2, Some(Shortfall::TooFewNodes)));
    assert_eq!(
        node.put(["x"], &PutOptions { kind: NAMED_KIND, ..create_put_options(1) }).await,
        Err(PutError::UnknownKind(NAMED_KIND))
    );
    assert_eq!(
        node.put(["x"], &PutOptions { lease: Duration::ZERO, ..create_put_options(1) }).await,
        Err(PutError::NoLease)
    );
    node.remove_peer(&net.hosts()[1].get_id());
    assert_eq!(node.put(["x"], &create_put_options(1)).await, Err(PutError::NoPeers));

    let net = start_simulated(30, 1).await;
    (1..30).for_each(|host| net.stop_host(host));
    assert_eq!(
        expect_incomplete(net.node(0).put(samples(100, 8, 1), &create_put_options(1)).await)
            .copies(),
        0
    );
}

#[tokio::test(start_paused = true)]
async fn lease_is_renewed_by_second_put_and_expires() {
    let hour = Duration::from_secs(3600);
    let net =
        start_configured(&Spec::simulated(20, 1), move |_, config| config.max_lease = hour).await;
    let (values, started) = (samples(10, 100, 1), SystemTime::now());
    let options = PutOptions { lease: hour, ..create_put_options(2) };
    let report = net.node(0).put(values.clone(), &options).await.unwrap();
    for copy in report.samples.iter().flat_map(|sample| sample.copies()) {
        assert!(
            copy.until.duration_since(started).unwrap().abs_diff(hour) < Duration::from_secs(60)
        );
    }
    sleep(hour / 2).await;
    let captured = capture_messages(&net);
    let renew_options = PutOptions { keys: KeysMode::Always, ..options };
    assert_eq!(net.node(0).put(values[..5].to_vec(), &renew_options).await.unwrap().copies(), 10);
    assert!(
        !captured
            .lock()
            .iter()
            .any(|captured| matches!(captured, CapturedMessage::Request(_, Request::Samples(_))))
    );
    sleep(hour / 2 - Duration::from_secs(10)).await;
    assert_readable(&net.node(1), &report, &values).await;
    sleep(Duration::from_secs(20)).await;
    let results = net.node(1).get(report.keys(), &GetOptions::default()).await.unwrap();
    assert!(results[..5].iter().all(|result| result.value().is_some()));
    assert!(results[5..].iter().all(|result| *result == Retrieval::NotThere));
}

#[tokio::test(start_paused = true)]
async fn put_with_short_timeout_stores_partially_and_reports_shortfalls() {
    let put_within = async |millis| {
        let net = start_configured(&Spec { dead: 0.3, ..Spec::simulated(300, 1) }, |_, _| ()).await;
        let (limit, start) = (Duration::from_millis(millis), Instant::now());
        let options = PutOptions { timeout: Some(limit), ..create_put_options(3) };
        let result = net.node(0).put(samples(300, 560, 1), &options).await;
        assert!(start.elapsed() <= limit);
        result
    };
    // Marking a peer dead takes longer than 2 s, so the put has to skip slow peers.
    assert_eq!(put_within(2000).await.unwrap().copies(), 900);
    let report = expect_incomplete(put_within(700).await);
    assert!(
        report.copies() > 300
            && report.shortfalls().all(|(_, reason)| reason == Shortfall::Deadline)
    );
}

#[tokio::test(start_paused = true)]
async fn dropped_put_sends_no_further_requests() {
    let net = start_simulated(100, 1).await;
    let (node, options) = (net.node(0), create_put_options(3));
    assert!(timeout(4 * RTT, node.put(samples(20_000, 560, 1), &options)).await.is_err());
    // Holders still forward the values that they have acknowledged.
    let (simulation, originator) = (net.get_simulation().unwrap(), net.hosts()[0].get_id());
    simulation.select_traffic(move |packet| packet.from == originator);
    sleep(Duration::from_secs(60)).await;
    assert_eq!(simulation.get_selected_traffic().requests, 0);
}

#[tokio::test(start_paused = true)]
async fn batch_hashed_in_parallel_is_reported_in_input_order() {
    let (net, mut values) = (start_simulated(30, 1).await, samples(4000, 1000, 1));
    values[3999] = values[5].clone();
    values[2000] = vec![0; MAX_VALUE + 1].into();
    let report = expect_incomplete(net.node(0).put(values.clone(), &create_put_options(2)).await);
    assert_eq!(Vec::from_iter(report.shortfalls()), [(2000, Shortfall::TooLarge)]);
    values.remove(2000);
    assert!(report.keys().eq(values.iter().map(|value| Key::new(Kind::CONTENT, value))));
    assert_eq!(report.copies(), 2 * 3998);
    assert_report_matches_stores(&net, &report);
}

#[tokio::test(start_paused = true)]
async fn warm_up_retries_peer_after_lost_handshakes() {
    let net = start_simulated(100, 1).await;
    let (node, network) = (net.node(0), net.get_simulation().unwrap());
    let (lossy_peer, mut packet_count) = (*node.peers()[0].peer.id(), 0);
    network.set_filter(move |packet| {
        packet_count += usize::from(packet.to == lossy_peer);
        packet.to != lossy_peer || packet_count > 2
    });
    assert_eq!(node.warm_up(None).await.open, 99);
}

#[tokio::test(start_paused = true)]
async fn short_lease_error_contains_granted_and_requested_durations() {
    let net = start_simulated(30, 1).await;
    let options = PutOptions { lease: Duration::from_secs(30 * 86_400), ..create_put_options(3) };
    let content = samples(1, 100_000, 1).remove(0);
    let errors = [
        net.node(0).put(["value"], &options).await.unwrap_err().to_string(),
        net.node(0).put_file(&content[..], &options).await.unwrap_err().to_string(),
    ];
    for error in errors {
        assert!(error.contains("a lease of 2days, and 30days was requested"), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn put_uses_next_closest_for_nodes_with_short_max_lease() {
    let net = start_configured(&Spec::simulated(60, 1), |index, config| {
        if index % 6 == 5 {
            config.max_lease = Duration::from_secs(60);
        }
    })
    .await;
    let report = net.node(0).put(samples(300, 560, 1), &create_put_options(3)).await.unwrap();
    sleep(Duration::from_secs(120)).await;
    assert_report_matches_stores(&net, &report);
    assert_eq!(report.copies(), 900);
}
