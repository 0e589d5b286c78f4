//! Holders push samples to their subscribers.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::{TryStreamExt, future::join_all};
use parking_lot::Mutex;
use strew::{Bytes, Config, GetOptions, Key, Kind, Node, PutOptions};
use strew_testnet::{Spec, Testnet, samples};
use strew_wire::message::{Request, Subscribe};
use tokio::time::{Instant, sleep, timeout};

use crate::harness::*;

const PUT_DELAY: Duration = Duration::from_secs(3);

/// A value of one packet comes from a holder, and a larger one through a relay.
const SMALL_SIZE: usize = 560;
const LARGE_SIZE: usize = 15_000;

/// Returns the time at which the stream ends, after it has yielded `value`.
async fn receive_value(node: Node, value: &Bytes) -> Instant {
    let key = Key::new(Kind::CONTENT, value);
    let options = GetOptions {
        size: Some(value.len()),
        wait: Duration::from_secs(10),
        ..GetOptions::default()
    };
    let samples: Vec<_> =
        node.subscribe_samples(vec![key, key], options).try_collect().await.unwrap();
    assert_eq!(samples, [(key, value.clone())]);
    Instant::now()
}

/// Has all nodes but the closest subscribe, calls `before_put` with the closest, and puts the value.
/// Returns how long after the put's end the last subscriber has the value.
async fn measure_delay(net: &Testnet, size: usize, before_put: impl FnOnce(&[usize])) -> Duration {
    let value = samples(1, size, 1).remove(0);
    let closest = net.find_closest(&Key::new(Kind::CONTENT, &value), 4);
    let subscribers = (1..net.hosts().len()).filter(|index| !closest.contains(index));
    let receive = join_all(subscribers.map(|index| receive_value(net.node(index), &value)));
    let put = async {
        sleep(PUT_DELAY).await;
        before_put(&closest);
        net.node(0).put([value.clone()], &PutOptions::default()).await.unwrap();
        Instant::now()
    };
    let (times, put_end) = tokio::join!(receive, put);
    times.into_iter().max().unwrap().saturating_duration_since(put_end)
}

#[tokio::test(start_paused = true)]
async fn each_subscriber_gets_small_value_once_from_one_of_three_holders_without_polling() {
    let net = start_simulated(40, 1).await;
    let captured = capture_messages(&net);
    assert!(measure_delay(&net, SMALL_SIZE, |_| ()).await < RTT / 2);
    let (mut receivers, mut ranks) = (Vec::new(), BTreeSet::new());
    for message in captured.lock().iter() {
        match message {
            CapturedMessage::Request(to, Request::Deliver(deliver))
                if !deliver.values.is_empty() =>
            {
                receivers.push(*to)
            }
            CapturedMessage::Request(_, Request::Subscribe(subscribe)) => {
                _ = ranks.insert(subscribe.rank)
            }
            CapturedMessage::Request(_, Request::Get(_)) => panic!("a subscriber has polled"),
            _ => {}
        }
    }
    assert!(receivers.len() >= 35 && BTreeSet::from_iter(&receivers).len() == receivers.len());
    assert_eq!(ranks.len(), 3);
}

#[tokio::test(start_paused = true)]
async fn subscriber_of_dead_holder_requests_value_from_announcer() {
    let net = start_simulated(40, 1).await;
    assert!(measure_delay(&net, SMALL_SIZE, |closest| net.stop_host(closest[1])).await < 6 * RTT);
}

#[tokio::test(start_paused = true)]
async fn relays_spread_the_deliveries_of_large_value() {
    let net = start_simulated(100, 1).await;
    let list_sent_bytes = || net.collect_node_rows().into_iter().map(|row| row.sent_bytes as usize);
    let before = Vec::from_iter(list_sent_bytes());
    let delay = measure_delay(&net, LARGE_SIZE, |_| ()).await;
    assert!(delay < 6 * RTT, "{delay:?}");
    let max_bytes =
        list_sent_bytes().zip(before).map(|(after, before)| after - before).max().unwrap();
    // Without relays, one of the three holders would send at least 32 copies.
    assert!(max_bytes < 32 * LARGE_SIZE, "{max_bytes}");
}

#[tokio::test(start_paused = true)]
async fn subscribers_of_one_key_agree_on_seven_relays_among_its_closest_nodes() {
    let net = start_simulated(100, 1).await;
    join_all((0..100).map(async |index| net.node(index).refresh().await)).await;
    let captured = capture_messages(&net);
    measure_delay(&net, LARGE_SIZE, |_| ()).await;
    let find_relay = |message: &CapturedMessage| match message {
        CapturedMessage::Request(to, Request::Subscribe(subscribe)) => {
            (subscribe.rank == Subscribe::RELAY).then_some(*to)
        }
        _ => None,
    };
    let relays = Vec::from_iter(captured.lock().iter().filter_map(find_relay));
    let closest = net.find_closest(&Key::new(Kind::CONTENT, &samples(1, LARGE_SIZE, 1)[0]), 24);
    let count_subscribers =
        |index: &usize| relays.iter().filter(|id| **id == net.hosts()[*index].get_id()).count();
    let mut counts = Vec::from_iter(closest.iter().map(count_subscribers));
    counts.sort_by(|a, b| b.cmp(a));
    assert!(10 * counts[..7].iter().sum::<usize>() >= 9 * relays.len(), "{counts:?}");
    assert!(counts[6] > 0 && 3 * counts[0] < relays.len(), "{counts:?}");
}

#[tokio::test(start_paused = true)]
async fn subscribers_of_dead_relay_turn_to_holders() {
    let net = start_simulated(40, 1).await;
    let delay = measure_delay(&net, LARGE_SIZE, |closest| net.stop_host(closest[3])).await;
    assert!(delay < 10 * RTT, "{delay:?}");
}

#[tokio::test(start_paused = true)]
async fn subscribers_behind_nat_get_value() {
    let net = Testnet::start(&Spec { nat: 0.5, ..Spec::simulated(40, 1) }).await.unwrap();
    assert!(measure_delay(&net, SMALL_SIZE, |_| ()).await < 15 * RTT);
}

#[tokio::test(start_paused = true)]
async fn subscription_yields_stored_sample_and_ends_without_absent_one() {
    let net = start_simulated(40, 1).await;
    let key =
        net.node(0).put(["one"], &PutOptions::default()).await.unwrap().keys().next().unwrap();
    let options = GetOptions { wait: Duration::from_secs(2), ..GetOptions::default() };
    let stream = net.node(1).subscribe_samples(vec![key, Key([1; 32])], options);
    assert_eq!(stream.try_collect::<Vec<_>>().await.unwrap(), [(key, "one".into())]);
}

#[tokio::test(start_paused = true)]
async fn subscription_yields_sample_that_is_put_after_its_last_search() {
    let (net, wait) = (start_simulated(40, 1).await, Duration::from_secs(6));
    let key = Key::new(Kind::CONTENT, b"late");
    let options = GetOptions { wait, timeout: Some(wait), ..GetOptions::default() };
    let stream = net.node(1).subscribe_samples(vec![key], options);
    let put = async {
        sleep(wait - 8 * RTT).await;
        net.node(0).put(["late"], &PutOptions::default()).await.unwrap();
    };
    let (samples, ()) = tokio::join!(stream.try_collect::<Vec<_>>(), put);
    assert_eq!(samples.unwrap(), [(key, "late".into())]);
}

#[tokio::test(start_paused = true)]
async fn later_subscriptions_need_no_handshake() {
    let (net, values) = (start_simulated(300, 1).await, samples(20, LARGE_SIZE, 1));
    net.node(0).put(values.clone(), &PutOptions::default()).await.unwrap();
    let subscriber = net.node(1);
    receive_value(subscriber.clone(), &values[0]).await;
    sleep(Duration::from_secs(10)).await;
    let open_peers = BTreeSet::from_iter(
        subscriber.peers().iter().filter(|peer| peer.open).map(|info| *info.peer.id()),
    );
    for value in &values {
        let closest = net.find_closest(&Key::new(Kind::CONTENT, value), 14);
        assert!(closest.iter().any(|index| open_peers.contains(&net.hosts()[*index].get_id())));
    }
    assert!(open_peers.len() < 200, "{}", open_peers.len());
}

#[tokio::test(start_paused = true)]
async fn subscriber_with_few_connections_opens_one_per_prefix_and_learns_of_few_nodes() {
    let configure = |index, config: &mut Config| {
        if index == 1 {
            config.connections = 64;
        }
    };
    let net = Testnet::start_with(&Spec::simulated(1000, 1), configure, &Default::default())
        .await
        .unwrap();
    let (subscriber, value) = (net.node(1), samples(1, LARGE_SIZE, 1).remove(0));
    net.node(0).put([value.clone()], &PutOptions::default()).await.unwrap();
    receive_value(subscriber.clone(), &value).await;
    let known_count = subscriber.peers().len();
    sleep(Duration::from_secs(10)).await;
    let peers = subscriber.peers();
    let open_ids = peers.iter().filter(|info| info.open).map(|info| info.peer.id());
    assert_eq!(BTreeSet::from_iter(open_ids.map(|id| id.0[0] >> 3)).len(), 32);
    assert!(peers.len() < known_count + 64, "{} {known_count}", peers.len());
}

#[tokio::test(start_paused = true)]
async fn subscriber_does_not_hedge_each_key_when_all_relays_are_overdue() {
    let (net, values) = (start_simulated(300, 1).await, samples(17, LARGE_SIZE, 1));
    net.node(0).put([values[0].clone()], &PutOptions::default()).await.unwrap();
    receive_value(net.node(1), &values[0]).await;
    sleep(Duration::from_secs(10)).await;
    let subscriptions = Arc::new(Mutex::new(BTreeSet::new()));
    let log = subscriptions.clone();
    net.get_simulation().unwrap().set_filter(move |packet| {
        let Some(Request::Subscribe(subscribe)) = decode_request(packet) else { return true };
        log.lock().extend(subscribe.keys.iter().map(|key| (*key, packet.to)));
        false
    });
    let keys = Vec::from_iter(values[1..].iter().map(|value| Key::new(Kind::CONTENT, value)));
    let options = GetOptions { wait: Duration::from_secs(10), ..GetOptions::default() };
    let stream = net.node(1).subscribe_samples(keys, options);
    timeout(5 * RTT, stream.try_collect::<Vec<_>>()).await.unwrap_err();
    let count = subscriptions.lock().len();
    assert!((17..20).contains(&count), "{count}");
}
