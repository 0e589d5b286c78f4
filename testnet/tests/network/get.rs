use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use strew::{GetOptions, Key, Kind, PutOptions, Retrieval};
use strew_testnet::{Spec, samples};
use strew_wire::{message::Answer, packet::Reply};

use crate::harness::*;

#[tokio::test(start_paused = true)]
async fn get_returns_not_there_only_after_20_closest_live_nodes_respond() {
    for seed in 0..10 {
        let net =
            start_configured(&Spec { dead: 0.2, ..Spec::simulated(400, seed) }, |_, _| ()).await;
        let (key, responders) =
            (Key::new(Kind::CONTENT, b"never put"), Arc::new(Mutex::new(Vec::new())));
        let log = responders.clone();
        net.get_simulation().unwrap().set_filter(move |packet| {
            // The first slice of a `Found` starts with its selector.
            if let Some(Reply::Slice(part)) =
                Reply::decode(packet.body).filter(|_| packet.is_response)
            {
                log.lock().extend(
                    (part.index == 0 && part.chunk.first() == Some(&3)).then_some(packet.from),
                );
            }
            true
        });
        assert_eq!(
            net.node(1).get([key], &GetOptions::default()).await.unwrap(),
            [Retrieval::NotThere]
        );
        let has_responded = |id| responders.lock().contains(&id);
        let closest = net.find_closest(&key, 21).into_iter().filter(|host| *host != 1).take(20);
        assert!(closest.map(|host| net.hosts()[host].get_id()).all(has_responded), "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn get_fetches_value_from_one_holder() {
    let net = start_simulated(200, 1).await;
    let values = samples(1, 560, 1);
    let report = net.node(0).put(values.clone(), &create_put_options(10)).await.unwrap();
    let captured = capture_messages(&net);
    assert_readable(&net.node(1), &report, &values).await;
    let has_value = |captured: &&CapturedMessage| matches!(captured, CapturedMessage::Response(_, Answer::Found(f)) if !f.values.is_empty());
    assert_eq!(captured.lock().iter().filter(has_value).count(), 1);
}

#[tokio::test(start_paused = true)]
async fn get_returns_could_not_ask_on_timeout_or_outage_and_recovers() {
    let net = start_simulated(100, 1).await;
    let values = samples(20, 560, 1);
    let report = net.node(0).put(values.clone(), &create_put_options(1)).await.unwrap();
    let (reader, id, absent) =
        (net.node(1), net.hosts()[1].get_id(), [Key([1; 32]), Key([200; 32])]);
    let short_timeout =
        GetOptions { timeout: Some(Duration::from_millis(250)), ..GetOptions::default() };
    assert_eq!(reader.get(absent, &short_timeout).await.unwrap(), vec![Retrieval::CouldNotAsk; 2]);
    net.get_simulation().unwrap().set_down(&id, true);
    assert_eq!(
        reader.get(absent, &GetOptions::default()).await.unwrap(),
        vec![Retrieval::CouldNotAsk; 2]
    );
    net.get_simulation().unwrap().set_down(&id, false);
    assert_readable(&reader, &report, &values).await;
}

#[tokio::test(start_paused = true)]
async fn get_returns_only_values_that_pass_local_validator() {
    let net = start_configured(&Spec::simulated(60, 1), |index, config| {
        config.validators.push(Arc::new(NamedValidator { accepts_all: index != 1 }));
        config.client_only = index == 1;
    })
    .await;
    let named = |replicas| PutOptions { kind: NAMED_KIND, ..create_put_options(replicas) };
    net.node(0).put(["a=bad", "b=bad", "c=soon"], &named(2)).await.unwrap();
    net.node(0).put(["a=good"], &named(3)).await.unwrap();
    let keys = [b"a", b"b", b"c"].map(|name| Key::new(NAMED_KIND, name));
    let results = net
        .node(1)
        .get(keys, &GetOptions { kind: NAMED_KIND, ..GetOptions::default() })
        .await
        .unwrap();
    assert_eq!(
        results,
        [Retrieval::Found("a=good".into()), Retrieval::NotThere, Retrieval::CouldNotAsk]
    );
    let as_content = net.node(1).get([keys[0]], &GetOptions::default()).await.unwrap();
    assert_eq!(as_content, [Retrieval::NotThere]);
}

#[tokio::test(start_paused = true)]
async fn get_returns_mixed_size_values_in_request_order() {
    let net = start_simulated(5, 1).await;
    let mut values: Vec<_> = [0, 1, 30, 560, 1200, 9000]
        .iter()
        .flat_map(|size| samples(150, *size, *size as u64))
        .collect();
    values.reverse();
    let report = net.node(0).put(values.clone(), &create_put_options(1)).await.unwrap();
    assert_readable(&net.node(1), &report, &values).await;
}

#[tokio::test(start_paused = true)]
async fn get_queries_next_peer_when_closest_lacks_value() {
    let net = start_configured(&Spec::simulated(12, 1), |index, config| {
        config.client_only = index == 1;
        config.admit = Some(Arc::new(move |_| index == 7));
    })
    .await;
    for value in samples(20, 100, 1) {
        let report = net.node(0).put([value.clone()], &create_put_options(1)).await.unwrap();
        net.hosts()[3..]
            .iter()
            .chain(&net.hosts()[..1])
            .for_each(|host| net.node(1).remove_peer(&host.get_id()));
        assert_readable(&net.node(1), &report, &[value]).await;
    }
}

#[tokio::test(start_paused = true)]
async fn get_succeeds_with_wrong_size_hint() {
    let net =
        start_configured(&Spec::simulated(2, 1), |index, config| config.client_only = index == 1)
            .await;
    for (count, size, size_hint) in
        [(100, 1000, Some(1)), (40, strew::MAX_VALUE, None), (20, 10, Some(usize::MAX))]
    {
        let values = samples(count, size, 1);
        let report = net.node(1).put(values.clone(), &create_put_options(1)).await.unwrap();
        let results = net
            .node(1)
            .get(report.keys(), &GetOptions { size: size_hint, ..GetOptions::default() })
            .await;
        assert!(
            results.unwrap().iter().map(Retrieval::value).eq(values.iter().map(Some)),
            "{size}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn put_and_get_wait_for_slow_validator() {
    let net = start_configured(&Spec { loss: 0.05, ..Spec::simulated(40, 1) }, |_, config| {
        config.validators.push(Arc::new(NamedValidator { accepts_all: false }));
    })
    .await;
    let values: Vec<_> = (0..60).map(|name| format!("{name}=slow")).collect();
    let report = net
        .node(0)
        .put(values, &PutOptions { kind: NAMED_KIND, ..create_put_options(2) })
        .await
        .unwrap();
    assert_on_closest(&net, &report, 2);
    assert_report_matches_stores(&net, &report);
    let results = net
        .node(1)
        .get(report.keys(), &GetOptions { kind: NAMED_KIND, ..GetOptions::default() })
        .await;
    assert!(results.unwrap().iter().all(|result| result.value().is_some()));
}

#[tokio::test(start_paused = true)]
async fn get_packs_values_from_one_peer_into_full_packets() {
    let net =
        start_configured(&Spec::simulated(2, 1), |i, config| config.client_only = i == 0).await;
    let (values, node) = (samples(2000, 700, 1), net.node(0));
    let report = node.put(values.clone(), &create_put_options(1)).await.unwrap();
    let ((), cost) = net.measure_cost(assert_readable(&node, &report, &values)).await;
    // One value per packet would take 2,000 requests.
    assert!(cost.requests < 1400, "{cost:?}");
}

#[tokio::test(start_paused = true)]
async fn duplicate_values_count_once_towards_max_bytes() {
    let spec = Spec { dead: 0.2, ..Spec::simulated(200, 1) };
    let (net, values) = (start_configured(&spec, |_, _| ()).await, samples(1000, 560, 1));
    let report = net.node(0).put(values, &create_put_options(3)).await.unwrap();
    let options = GetOptions { max_bytes: 1000 * 560, ..GetOptions::default() };
    let results = net.node(1).get(report.keys(), &options).await.unwrap();
    assert_eq!(results.iter().filter_map(Retrieval::value).count(), 1000);
}
