//! A publisher with its own cache and routing table, and receivers that run only a `Republisher`.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use rand::{SeedableRng, rngs::StdRng};
use strew_republish::{Coverage, Host, Limits, Republisher, Settings, run_republish};
use strew_sim::{Conditions, Endpoint, Network};
use strew_wire::{
    Key, Link, LinkConfig, LinkError, NodeId, Peer, Transport,
    clock::Clock,
    message::{
        Answer, Record, Request,
        provider::{BatchStore, Grant, Prove},
    },
    packet::{Frame, Reason, Reply},
};
use tokio::{
    sync::broadcast,
    task::JoinHandle,
    time::{Instant, sleep},
};

use crate::harness::*;

struct TestNode {
    republisher: Arc<Republisher>,
    link: Link,
    endpoint: Arc<Endpoint>,
}

impl TestNode {
    fn start(endpoint: Arc<Endpoint>, settings: Settings) -> Self {
        let rng = StdRng::from_seed(endpoint.local().id().0);
        let republisher = Arc::new(Republisher::new(settings, None, Clock::start(), rng).unwrap());
        let link = Link::new(endpoint.clone(), republisher.clone(), &LinkConfig::default());
        republisher.attach(&link);
        let receiver = link.clone();
        endpoint.listen(move |inbound| receiver.receive(inbound));
        Self { republisher, link, endpoint }
    }

    fn get_id(&self) -> NodeId {
        *self.endpoint.local().id()
    }
}

#[derive(Default)]
struct Cache {
    held: Mutex<BTreeMap<Key, Coverage>>,
    table: Mutex<Vec<Peer>>,
}

impl Host for Cache {
    fn held(&self) -> Vec<Key> {
        self.held.lock().keys().copied().collect()
    }

    fn coverage(&self, key: &Key) -> Option<Coverage> {
        self.held.lock().get(key).cloned()
    }

    fn receivers(&self, key: &Key, count: usize) -> Vec<Peer> {
        select_closest(key, &self.table.lock(), count, Peer::id)
    }
}

/// The traffic observed on the network.
#[derive(Default)]
struct TrafficLog {
    /// When each receiver was last sent each key, in seconds.
    last_sent: HashMap<(NodeId, Key), u64>,
    /// The minimum and maximum interval between two sends of one key to one receiver.
    interval_range: Option<(u64, u64)>,
    store_count: usize,
    /// The second, the receiver and the size of each `BatchStore`.
    batches: Vec<(u64, NodeId, usize)>,
    /// Hashes and requests that were refused.
    refused_count: usize,
}

struct TestNetwork {
    network: Network,
    publisher: TestNode,
    receivers: Vec<TestNode>,
    cache: Arc<Cache>,
    inserts: broadcast::Sender<Key>,
    task: JoinHandle<()>,
    log: Arc<Mutex<TrafficLog>>,
}

impl TestNetwork {
    fn start(receivers: usize, held: &[Key]) -> Self {
        let network = Network::new(
            1,
            Conditions { latency: Duration::from_millis(50), ..Conditions::default() },
        );
        let create_node = || TestNode::start(network.add_endpoint(), Settings::default());
        let (publisher, receivers) =
            (create_node(), (0..receivers).map(|_| create_node()).collect::<Vec<_>>());
        let cache = Arc::new(Cache::default());
        cache.held.lock().extend(held.iter().map(|key| (*key, Coverage::whole())));
        cache.table.lock().extend(receivers.iter().map(|node| node.endpoint.local()));
        let (inserts, events) = broadcast::channel(16);
        let (republisher, link, host) =
            (publisher.republisher.clone(), publisher.link.clone(), cache.clone());
        let task = tokio::spawn(async move {
            run_republish(&republisher, &link, &*host, Some(events), std::future::pending()).await;
        });
        let log = Arc::new(Mutex::new(TrafficLog::default()));
        let (shared, start, host) = (log.clone(), Instant::now(), cache.clone());
        network.set_filter(move |packet| {
            let (log, now) = (&mut *shared.lock(), start.elapsed().as_secs());
            if packet.is_response {
                log.refused_count += match Reply::decode(packet.body) {
                    Some(Reply::Refused(_)) => 1,
                    Some(Reply::Slice(part)) => match Answer::decode(&part.chunk) {
                        Some(Answer::Accepted(bits)) => bits.len() - bits.num_set_bits(),
                        _ => 0,
                    },
                    _ => 0,
                };
            } else if let Ok(Frame::Push(push)) = Frame::decode(packet.body) {
                let batch: BatchStore = match Request::decode(&push.chunk) {
                    Ok(Request::Store(store)) => {
                        log.store_count += 1;
                        store.into()
                    }
                    Ok(Request::BatchStore(batch)) => {
                        log.batches.push((now, packet.to, batch.hashes.len()));
                        batch
                    }
                    _ => return true,
                };
                for key in batch.hashes {
                    assert!(host.coverage(&key).is_some(), "a dropped key is sent");
                    if let Some(interval) =
                        log.last_sent.insert((packet.to, key), now).map(|last| now - last)
                    {
                        log.interval_range =
                            Some(log.interval_range.map_or((interval, interval), |(min, max)| {
                                (min.min(interval), max.max(interval))
                            }));
                    }
                }
            }
            true
        });
        Self { network, publisher, receivers, cache, inserts, task, log }
    }

    fn insert(&self, key: Key, coverage: Coverage) {
        self.cache.held.lock().insert(key, coverage);
        self.inserts.send(key).unwrap();
    }

    /// The coverage of `key` at each receiver that has a record of it.
    fn collect_coverages(&self, key: &Key) -> Vec<Coverage> {
        let providers = self.receivers.iter().flat_map(|node| node.republisher.providers(key));
        providers.map(|provider| provider.coverage).collect()
    }
}

async fn sleep_seconds(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
}

#[tokio::test(start_paused = true)]
async fn intervals_are_25_to_50_minutes_for_48_hours_without_expiry_or_refusal() {
    let keys = generate_keys(10_000);
    let testnet = TestNetwork::start(100, &keys);
    sleep_seconds(41 * MINUTE).await;
    assert_eq!(testnet.log.lock().last_sent.len(), 23 * 10_000);
    for hour in 1..48 {
        sleep_seconds(HOUR).await;
        let dropped = &keys[hour * 10..][..10];
        dropped.iter().for_each(|key| _ = testnet.cache.held.lock().remove(key));
        assert!(
            keys[500..].iter().step_by(97).all(|key| testnet.collect_coverages(key).len() == 23)
        );
    }
    let log = testnet.log.lock();
    let (shortest, longest) = log.interval_range.unwrap();
    println!("intervals of {shortest} to {longest} s");
    assert!(shortest >= 25 * MINUTE && longest <= 50 * MINUTE, "{shortest} to {longest}");
    let end = 47 * HOUR + 41 * MINUTE;
    let held = log.last_sent.iter().filter(|((_, key), _)| testnet.cache.coverage(key).is_some());
    assert!(held.into_iter().all(|(_, last)| end - last <= 50 * MINUTE));
    assert_eq!((log.refused_count, testnet.collect_coverages(&keys[10]).len()), (0, 0));
    let mut cycles: Vec<_> = log.batches.iter().map(|(second, to, _)| (*second, *to)).collect();
    cycles.sort();
    assert!(
        cycles.windows(2).all(|pair| pair[0] != pair[1]),
        "one batch for each receiver and cycle"
    );
}

#[tokio::test(start_paused = true)]
async fn first_announcement_reaches_23_closest_and_coverage_update_waits_for_cycle() {
    let (testnet, key) = (TestNetwork::start(60, &[]), generate_keys(1)[0]);
    let (narrow, wide) = (Coverage::of([3]).unwrap(), Coverage::of([3, 200]).unwrap());
    sleep_seconds(1).await;
    testnet.insert(key, narrow.clone());
    sleep_seconds(1).await;
    assert_eq!(
        (testnet.log.lock().store_count, testnet.collect_coverages(&key)),
        (23, vec![narrow.clone(); 23])
    );
    let has_record = |id: &NodeId| testnet.log.lock().last_sent.contains_key(&(*id, key));
    assert!(testnet.cache.receivers(&key, 23).iter().map(Peer::id).all(has_record));

    testnet.insert(key, wide.clone());
    sleep_seconds(30 * MINUTE - 2).await;
    assert_eq!(testnet.collect_coverages(&key), vec![narrow; 23]);
    sleep_seconds(20 * MINUTE + 2).await;
    assert_eq!(testnet.collect_coverages(&key), vec![wide.clone(); 23]);
    assert!(wide.contains(200) && !wide.contains(4) && !wide.is_whole());
}

#[tokio::test(start_paused = true)]
async fn keys_with_lost_insert_events_get_cold_start_due_times() {
    let (testnet, keys) = (TestNetwork::start(5, &[]), generate_keys(1000));
    sleep_seconds(1).await;
    keys.iter().for_each(|key| testnet.insert(*key, Coverage::whole()));
    let count_announced =
        || keys.iter().filter(|key| testnet.collect_coverages(key).len() == 5).count();
    sleep_seconds(5).await;
    assert!((16..100).contains(&count_announced()), "{}", count_announced());
    sleep_seconds(40 * MINUTE).await;
    assert_eq!(count_announced(), 1000);
}

#[tokio::test(start_paused = true)]
async fn burst_of_10_000_keys_is_paced_without_refusal() {
    let (testnet, keys) = (TestNetwork::start(40, &[]), generate_keys(10_000));
    testnet
        .network
        .set_conditions(Conditions { jitter: Duration::from_millis(40), ..Conditions::default() });
    sleep_seconds(1).await;
    testnet.cache.held.lock().extend(keys.iter().map(|key| (*key, Coverage::whole())));
    testnet.publisher.republisher.insert(keys.clone());
    sleep_seconds(12 * MINUTE).await;
    assert!(keys.iter().all(|key| testnet.collect_coverages(key).len() == 23
        && testnet.publisher.republisher.is_announced(key)));
    let log = testnet.log.lock();
    assert!(log.refused_count == 0 && log.batches.len() < 230_000 / 31);
}

#[tokio::test(start_paused = true)]
async fn unresponsive_receiver_does_not_delay_other_receivers() {
    let testnet = TestNetwork::start(10, &generate_keys(3000));
    testnet.network.set_down(&testnet.receivers[0].get_id(), true);
    sleep_seconds(6 * HOUR).await;
    let log = testnet.log.lock();
    assert!(log.last_sent.len() == 9 * 3000 && log.interval_range.unwrap().1 <= 50 * MINUTE);
    assert!(testnet.publisher.link.count_pending_packets() <= 2);
}

#[tokio::test(start_paused = true)]
async fn lost_or_refused_announcement_is_retried_within_minutes() {
    let (testnet, keys) = (TestNetwork::start(3, &[]), generate_keys(2));
    testnet.insert(keys[0], Coverage::whole());
    sleep_seconds(5).await;
    testnet.network.set_down(&testnet.receivers[0].get_id(), true);
    // This receiver has restarted, with capacity for one record until that expires.
    let limits =
        Limits { records_per_holder: 1, lifetime: Duration::from_secs(100), ..Limits::default() };
    let from_seconds = |seconds| Duration::from_secs(seconds);
    let settings = Settings {
        steady_state_min: from_seconds(30),
        steady_state_max: from_seconds(50),
        cold_start_max: from_seconds(40),
        lookahead: from_seconds(5),
        limits,
        ..Settings::default()
    };
    let restarted = TestNode::start(testnet.receivers[1].endpoint.clone(), settings);
    let (first, second) = (Key([1; 32]), Key([2; 32]));
    testnet.insert(first, Coverage::whole());
    sleep_seconds(5).await;
    testnet.insert(second, Coverage::whole());
    sleep_seconds(30).await;
    assert_eq!(
        (
            restarted.republisher.providers(&first).len(),
            restarted.republisher.providers(&second).len()
        ),
        (1, 0)
    );
    testnet.network.set_down(&testnet.receivers[0].get_id(), false);
    sleep_seconds(2 * MINUTE).await;
    assert_eq!(restarted.republisher.providers(&second).len(), 1);
    assert_eq!(testnet.receivers[0].republisher.providers(&second).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn key_is_not_announced_until_a_receiver_accepts_it() {
    let (testnet, key) = (TestNetwork::start(3, &[]), generate_keys(1)[0]);
    let table = std::mem::take(&mut *testnet.cache.table.lock());
    testnet.insert(key, Coverage::whole());
    sleep_seconds(5 * MINUTE).await;
    assert!(!testnet.publisher.republisher.is_announced(&key));
    *testnet.cache.table.lock() = table;
    sleep_seconds(2 * MINUTE + 2).await;
    assert!(
        testnet.publisher.republisher.is_announced(&key)
            && testnet.collect_coverages(&key).len() == 3
    );
}

#[tokio::test(start_paused = true)]
async fn token_is_granted_only_to_the_holder_that_requested_it() {
    let testnet = TestNetwork::start(2, &[]);
    let (receiver, other_node) = (testnet.receivers[0].endpoint.local(), &testnet.receivers[1]);
    let record = |node: &TestNode| Record::new(node.endpoint.local().record().to_vec()).unwrap();
    let send_request =
        async |request: Request| testnet.publisher.link.request(&receiver, request.encode()).await;
    let refused = |reason: Reason| Err(LinkError::Refused(reason.into()));
    let nonce = [1; 16];
    assert_eq!(
        send_request(Request::Prove(Prove { nonce, record: record(other_node) })).await,
        refused(Reason::Invalid)
    );
    // The publisher has no pending proof, so it refuses the grant.
    assert_eq!(
        send_request(Request::Prove(Prove { nonce, record: record(&testnet.publisher) })).await,
        refused(Reason::Unproven)
    );
    assert_eq!(
        send_request(Request::Grant(Grant { nonce, token: nonce })).await,
        refused(Reason::Invalid)
    );
}

#[tokio::test(start_paused = true)]
async fn task_exits_on_stop_or_closed_channel() {
    let TestNetwork { publisher, cache, inserts, task, .. } =
        TestNetwork::start(1, &generate_keys(10));
    sleep_seconds(HOUR).await;
    assert!(!task.is_finished());
    drop(inserts);
    sleep_seconds(1).await;
    assert!(task.is_finished());
    let stopped =
        run_republish(&publisher.republisher, &publisher.link, &*cache, None, sleep_seconds(5));
    tokio::time::timeout(Duration::from_secs(6), stopped).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn burst_of_new_keys_does_not_delay_refreshes() {
    let keys = generate_keys(18_000);
    let testnet = TestNetwork::start(3, &[]);
    let insert_keys = |keys: &[Key]| {
        testnet.cache.held.lock().extend(keys.iter().map(|key| (*key, Coverage::whole())));
        testnet.publisher.republisher.insert(keys.iter().copied());
    };
    sleep_seconds(1).await;
    insert_keys(&keys[..2000]);
    sleep_seconds(38 * MINUTE).await;
    insert_keys(&keys[2000..]);
    sleep_seconds(13 * MINUTE).await;
    let is_refreshed = |key: &Key| {
        testnet.log.lock().last_sent[&(testnet.receivers[0].get_id(), *key)] >= 25 * MINUTE
    };
    assert!(keys[..2000].iter().all(is_refreshed));
}

#[tokio::test(start_paused = true)]
async fn due_times_are_restored_and_pending_record_is_saved_as_due() {
    let (testnet, keys) = (TestNetwork::start(3, &[]), generate_keys(2));
    sleep_seconds(1).await;
    testnet.insert(keys[0], Coverage::whole());
    sleep_seconds(5).await;
    testnet.network.set_down(&testnet.publisher.get_id(), true);
    testnet.insert(keys[1], Coverage::whole());
    sleep_seconds(1).await;
    let saved: BTreeMap<_, _> = testnet.publisher.republisher.due_times().into_iter().collect();
    assert!(saved[&keys[0]] > saved[&keys[1]] + Duration::from_secs(29 * MINUTE));

    let restarted =
        TestNode::start(testnet.network.add_endpoint(), Settings::default()).republisher;
    restarted.restore(saved.clone().into_iter().collect());
    assert!(restarted.due_times().contains(&(keys[0], saved[&keys[0]])));
}
