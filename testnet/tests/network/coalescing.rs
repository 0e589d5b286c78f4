//! Small calls that run at the same time.

use futures::future::join_all;
use strew::{Bytes, GetOptions, Key, Kind, PutOptions, Retrieval, Shortfall};
use strew_testnet::samples;
use tokio::time::Instant;

use crate::harness::*;

#[tokio::test(start_paused = true)]
async fn concurrent_small_calls_share_requests_and_get_their_own_results() {
    let (net, values) = (start_simulated(30, 1).await, samples(2000, 50, 1));
    let (writer, reader) = (net.node(0), net.node(1));
    tokio::join!(writer.warm_up(None), reader.warm_up(None));
    let put =
        async |value: &Bytes| writer.put([value.clone()], &PutOptions::default()).await.unwrap();
    let (reports, cost) = net.measure_cost(join_all(values.iter().map(put))).await;
    // By itself, each put would take three requests.
    assert!(cost.requests < 1000, "{}", cost.requests);
    for (report, value) in reports.iter().zip(&values) {
        assert!(report.keys().eq([Key::new(Kind::CONTENT, value)]) && report.copies() == 3);
        assert_on_closest(&net, report, 3);
    }
    let get = async |value: &Bytes| {
        let results = reader.get([Key::new(Kind::CONTENT, value)], &GetOptions::default()).await;
        assert_eq!(results.unwrap(), [Retrieval::Found(value.clone())]);
    };
    let (_, cost) = net.measure_cost(join_all(values.iter().map(get))).await;
    assert!(cost.requests < 500, "{}", cost.requests);
}

#[tokio::test(start_paused = true)]
async fn dead_holder_or_missing_sample_delays_no_other_call() {
    let (net, values) = (start_simulated(100, 1).await, samples(50, 50, 1));
    let (node, keys) =
        (net.node(0), Vec::from_iter(values.iter().map(|value| Key::new(Kind::CONTENT, value))));
    node.warm_up(None).await;
    let dead = net.find_closest(&keys[49], 1)[0];
    net.stop_host(dead);
    let start = Instant::now();
    let put = async |value: &Bytes| {
        node.put([value.clone()], &create_put_options(1)).await.unwrap();
        start.elapsed()
    };
    for (key, time) in keys.iter().zip(join_all(values.iter().map(put)).await) {
        let is_affected = key.distance(&net.hosts()[dead].get_id())
            < key.distance(&net.hosts()[net.find_closest(key, 1)[0]].get_id());
        assert!(is_affected || time < 6 * RTT, "{time:?}");
    }

    let absent = Key::new(Kind::CONTENT, b"absent");
    let get = async |key: &Key| node.get([*key], &GetOptions::default()).await.unwrap().remove(0);
    let mut results = join_all(keys.iter().chain([&absent]).map(get)).await;
    assert_eq!(results.pop(), Some(Retrieval::NotThere));
    assert!(results.into_iter().eq(values.into_iter().map(Retrieval::Found)));
}

#[tokio::test(start_paused = true)]
async fn invalid_value_fails_only_its_own_put() {
    let add_validator = |_, config: &mut strew::Config| {
        config.validators.push(std::sync::Arc::new(NamedValidator { accepts_all: false }))
    };
    let net = start_configured(&strew_testnet::Spec::simulated(10, 1), add_validator).await;
    let (node, options) = (net.node(0), PutOptions { kind: NAMED_KIND, ..PutOptions::default() });
    let mut results =
        join_all(["a=1", "b=2", "c=3", "d=4", "e=bad"].map(|value| node.put([value], &options)))
            .await;
    assert!(expect_incomplete(results.pop().unwrap()).shortfalls().eq([(0, Shortfall::Invalid)]));
    assert!(results.iter().all(Result::is_ok));
}
