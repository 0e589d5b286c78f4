//! The results of puts and gets during and after an outage of the local node or of its peers.

use std::{collections::HashSet, sync::Arc};

use proptest::{prelude::*, test_runner::RngSeed};
use strew::{
    Bytes, Config, FileError, GetOptions, Key, Kind, Node, PinOptions, PutError, PutOptions,
    Retrieval, cut_file,
};
use strew_testnet::{Spec, Tables, Testnet, samples};
use strew_wire::message::Request;
use tokio::time::{Duration, Instant, sleep};

use crate::harness::*;

const SECOND: Duration = Duration::from_secs(1);

/// Disconnects a host after `delay`, and reconnects it after `duration`.
async fn disconnect_host(net: &Testnet, host: usize, delay: Duration, duration: Duration) {
    let set_down =
        |is_down| net.get_simulation().unwrap().set_down(&net.hosts()[host].get_id(), is_down);
    sleep(delay).await;
    set_down(true);
    sleep(duration).await;
    set_down(false);
}

/// Host 0 and host 1 store nothing, so every read and write crosses the network.
async fn start_with_two_clients(spec: Spec) -> Testnet {
    start_configured(&spec, |index, config| config.client_only = index < 2).await
}

async fn count_not_there(reader: &Node, keys: impl IntoIterator<Item = Key>) -> usize {
    let results = reader.get(keys, &GetOptions::default()).await.unwrap();
    results.iter().filter(|result| **result == Retrieval::NotThere).count()
}

#[tokio::test(start_paused = true)]
async fn get_never_returns_not_there_for_stored_keys_during_or_after_reader_outage() {
    for seconds in [2, 3, 5, 8, 15] {
        let net = start_with_two_clients(Spec::simulated(100, 1)).await;
        let (reader, values) = (net.node(1), samples(1000, 560, 1));
        let report = net.node(0).put(values.clone(), &create_put_options(3)).await.unwrap();
        reader.warm_up(None).await;
        let outage = disconnect_host(&net, 1, Duration::ZERO, seconds * SECOND);
        let get = async {
            sleep(RTT / 10).await;
            count_not_there(&reader, report.keys()).await
        };
        assert_eq!(tokio::join!(outage, get).1, 0, "{seconds} s");
        assert_readable(&reader, &report, &values).await;
    }
}

#[tokio::test(start_paused = true)]
async fn put_stores_on_closest_during_and_after_originator_outage() {
    for seconds in [2, 3, 5] {
        let net = start_with_two_clients(Spec::simulated(100, 1)).await;
        let (node, options) = (net.node(0), create_put_options(3));
        node.warm_up(None).await;
        let outage = disconnect_host(&net, 0, Duration::ZERO, seconds * SECOND);
        let put = async {
            sleep(RTT / 10).await;
            node.put(samples(300, 560, 1), &options).await
        };
        assert_on_closest(&net, &tokio::join!(outage, put).1.unwrap(), 3);
        assert_on_closest(&net, &node.put(samples(300, 560, 2), &options).await.unwrap(), 3);
    }
}

#[tokio::test(start_paused = true)]
async fn get_retries_holder_marked_dead_by_earlier_get() {
    let (net, values) = (start_with_two_clients(Spec::simulated(100, 1)).await, samples(1, 560, 1));
    let report = net.node(0).put(values.clone(), &create_put_options(1)).await.unwrap();
    let (reader, holder) = (net.node(1), report.samples[0].copies()[0].node);
    net.get_simulation().unwrap().set_down(&holder, true);
    assert_eq!(count_not_there(&reader, report.keys()).await, 1);
    net.get_simulation().unwrap().set_down(&holder, false);
    assert_readable(&reader, &report, &values).await;
}

#[tokio::test(start_paused = true)]
async fn put_in_small_partition_reports_only_retrievable_samples() {
    let net = start_with_two_clients(Spec::simulated(200, 1)).await;
    let (node, options) = (net.node(0), create_put_options(3));
    node.warm_up(None).await;
    let partition: HashSet<_> = [0, 2, 3, 4, 5].map(|host| net.hosts()[host].get_id()).into();
    let network = net.get_simulation().unwrap();
    network.set_filter(move |packet| {
        partition.contains(&packet.from) == partition.contains(&packet.to)
    });
    let (Ok(report) | Err(PutError::Incomplete(report))) =
        node.put(samples(200, 560, 1), &options).await
    else {
        panic!("the put did not start");
    };
    network.set_filter(|_| true);
    let stored = report.samples.iter().filter(|sample| sample.shortfall().is_none());
    assert_eq!(count_not_there(&net.node(1), stored.filter_map(|sample| sample.key())).await, 0);

    let values = samples(200, 560, 2);
    let report = node.put(values.clone(), &options).await.unwrap();
    assert_readable(&net.node(1), &report, &values).await;
}

#[tokio::test(start_paused = true)]
async fn put_file_and_get_file_resume_after_60_second_outage() {
    for delay in [Duration::ZERO, 7 * RTT] {
        let net = start_with_two_clients(Spec::simulated(60, 1)).await;
        let (content, mut output) = (samples(1, 2_000_000, 1).remove(0), Vec::new());
        let (writer, reader, put, get) =
            (net.node(0), net.node(1), create_put_options(3), GetOptions::default());
        let outage = |host| disconnect_host(&net, host, delay, 60 * SECOND);
        let start = Instant::now();
        let file = tokio::join!(outage(0), writer.put_file(&content[..], &put)).1.unwrap();
        tokio::join!(outage(1), reader.get_file(file.key, &mut output, &get)).1.unwrap();
        assert!(output == content && file.copies >= 2 * strew::file_samples(file.len) + 14);
        assert!(start.elapsed() < 150 * SECOND, "{:?}", start.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn put_file_waits_for_required_holder_and_fails_fast_with_too_few_nodes() {
    let (net, content) = (start_simulated(3, 1).await, samples(1, 100_000, 1).remove(0));
    let (node, options) = (net.node(0), create_put_options(3));
    let outage = disconnect_host(&net, 2, Duration::ZERO, 60 * SECOND);
    tokio::join!(outage, node.put_file(&content[..], &options)).1.unwrap();
    let (result, cost) =
        net.measure_cost(node.put_file(&content[..], &create_put_options(4))).await;
    assert!(matches!(result, Err(FileError::Put(_))) && cost.ms < 2000.0, "{cost:?}");
}

#[tokio::test(start_paused = true)]
async fn file_transfer_fails_during_permanent_outage() {
    let net = start_with_two_clients(Spec::simulated(30, 1)).await;
    let (node, content) = (net.node(0), samples(1, 100_000, 1).remove(0));
    let key = node.put_file(&content[..], &create_put_options(3)).await.unwrap().key;
    net.get_simulation().unwrap().set_down(&net.hosts()[0].get_id(), true);
    let (put, put_cost) =
        net.measure_cost(node.put_file(&content[..], &create_put_options(3))).await;
    let options = GetOptions::default();
    let (get, get_cost) = net.measure_cost(node.get_file(key, tokio::io::sink(), &options)).await;
    assert!(matches!((put, get), (Err(FileError::Put(_)), Err(FileError::CouldNotAsk(..)))));
    assert!(put_cost.ms.max(get_cost.ms) < 150_000.0, "{put_cost:?} {get_cost:?}");
}

#[tokio::test(start_paused = true)]
async fn absent_key_returns_not_there_after_peers_restart_as_clients() {
    let (net, absent) = (start_simulated(4, 1).await, Key::new(Kind::CONTENT, b"absent"));
    let _clients = [2, 3].map(|host| {
        let endpoint = net.hosts()[host].get_endpoint().unwrap();
        let config = Config { client_only: true, refresh: None, ..Config::default() };
        let client = Arc::new(Node::new(endpoint.clone(), config).unwrap());
        let receiver = Arc::downgrade(&client);
        endpoint.listen(move |inbound| receiver.upgrade().unwrap().receive(inbound));
        client
    });
    for _ in 0..2 {
        assert_eq!(count_not_there(&net.node(0), [absent]).await, 1);
        assert_eq!(net.node(0).peers().len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn failed_provider_lookup_or_unreachable_provider_returns_could_not_ask() {
    let lease = 60 * SECOND;
    let net =
        start_configured(&Spec::simulated(60, 1), move |_, config| config.max_lease = lease).await;
    let (put, values) = (PutOptions { lease, ..create_put_options(1) }, samples(1, 560, 1));
    let report = net.node(0).put(values.clone(), &put).await.unwrap();
    net.node(0).pin(report.keys(), &PinOptions { put, ..PinOptions::default() }).await.unwrap();
    // Only the provider has the value after this.
    sleep(3 * lease).await;
    let (reader, network) = (net.node(1), net.get_simulation().unwrap());
    let options = GetOptions { timeout: Some(5 * SECOND), ..GetOptions::default() };

    let provider = net.hosts()[0].get_id();
    network.set_down(&provider, true);
    let results = reader.get(report.keys(), &GetOptions::default()).await.unwrap();
    assert_eq!(results, [Retrieval::CouldNotAsk]);
    network.set_filter(|packet| !matches!(decode_request(packet), Some(Request::GetProviders(_))));
    assert_eq!(reader.get(report.keys(), &options).await.unwrap(), [Retrieval::CouldNotAsk]);

    network.set_down(&provider, false);
    network.set_filter(|_| true);
    assert_readable(&reader, &report, &values).await;
}

#[tokio::test(start_paused = true)]
async fn node_resumes_fast_refresh_after_losing_peers() {
    let spec = Spec { tables: Tables::Joined, ..Spec::simulated(24, 1) };
    let net = Testnet::start(&spec).await.unwrap();
    sleep(3600 * SECOND).await;
    (2..24).for_each(|host| net.stop_host(host));
    let (captured, local) = (capture_messages(&net), net.hosts()[0].get_id().key());
    sleep(600 * SECOND).await;
    let is_refresh = |captured: &&CapturedMessage| {
        matches!(captured, CapturedMessage::Request(to, Request::Find(find))
            if *to == net.hosts()[1].get_id() && find.among > 1 && find.keys[..] == [local])
    };
    let refresh_count = captured.lock().iter().filter(is_refresh).count();
    assert!(refresh_count >= 12, "{refresh_count}");
}

/// Puts a file and reads it twice. The originator and the reader each have one outage.
async fn transfer_with_outages(spec: Spec, content: Bytes, delay: Duration, duration: Duration) {
    let net = start_with_two_clients(spec).await;
    let (writer, reader, put, get) =
        (net.node(0), net.node(1), create_put_options(3), GetOptions::default());
    let outage = |host| disconnect_host(&net, host, delay, duration);
    let may_fail = duration > 60 * SECOND;
    let file = match tokio::join!(outage(0), writer.put_file(&content[..], &put)).1 {
        Err(FileError::Put(_)) if may_fail => writer.put_file(&content[..], &put).await.unwrap(),
        result => result.unwrap(),
    };

    let keys = Vec::from_iter(cut_file(&content).iter().map(|v| Key::new(Kind::CONTENT, v)));
    let mut output = Vec::new();
    let (_, result, not_there_count) = tokio::join!(
        outage(1),
        reader.get_file(file.key, &mut output, &get),
        count_not_there(&reader, keys.iter().copied().step_by(5)),
    );
    assert_eq!(not_there_count, 0);
    match result {
        Err(FileError::CouldNotAsk(..)) if may_fail => assert!(content.starts_with(&output)),
        result => assert!(result.unwrap() == file.len && output == content),
    }
    let results = reader.get(keys, &get).await.unwrap();
    assert!(results.iter().all(|result| result.value().is_some()));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 0, ..ProptestConfig::default()
    })]

    #[test]
    fn get_never_returns_not_there_for_acknowledged_samples(
        seed: u64,
        nodes in prop_oneof![8..20usize, 20..150usize],
        loss in prop::sample::select(&[0.0, 0.01, 0.05, 0.1]),
        dead in prop::sample::select(&[0.0, 0.1, 0.3]),
        outage_delay_ms in 0..1500u64,
        outage_ms in prop_oneof![1000..12_000u64, 12_000..=120_000u64],
        file_size in prop_oneof![0..5000usize, 5000..500_000usize],
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build()?;
        runtime.block_on(transfer_with_outages(
            Spec { loss, dead, ..Spec::simulated(nodes, seed) },
            samples(1, file_size, seed).remove(0),
            Duration::from_millis(outage_delay_ms),
            Duration::from_millis(outage_ms),
        ));
    }
}
