//! The limits of a simulated discv5 host.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use strew_sim::{Conditions, Endpoint, HostModel, Network};
use strew_wire::{Protocol, Transport, TransportError};
use tokio::time::{Instant, sleep};

/// Enough for every core to finish its last job.
const IDLE_TIME: Duration = Duration::from_millis(10);

fn start_hosts(count: usize, model: HostModel) -> (Network, Vec<Arc<Endpoint>>) {
    let latency = Duration::from_millis(50);
    let network = Network::new(1, Conditions { latency, ..Conditions::default() });
    network.set_host_model(model);
    let hosts = Vec::from_iter((0..count).map(|_| network.add_endpoint()));
    hosts.iter().for_each(|host| host.listen(|inbound| inbound.respond(vec![1])));
    (network, hosts)
}

async fn send_request(from: &Endpoint, to: &Endpoint) -> Result<Vec<u8>, TransportError> {
    from.request(&to.local(), Protocol::Frames, vec![1; 500]).await
}

/// Hosts 1 and up each open a session with host 0, and then all send one request at once.
async fn send_burst(sender_count: usize, model: HostModel) -> Vec<Result<Vec<u8>, TransportError>> {
    let (_network, hosts) = start_hosts(1 + sender_count, model);
    for host in &hosts[1..] {
        send_request(host, &hosts[0]).await.unwrap();
    }
    sleep(IDLE_TIME).await;
    join_all(hosts[1..].iter().map(|host| send_request(host, &hosts[0]))).await
}

#[tokio::test(start_paused = true)]
async fn handshakes_and_packets_take_the_cpu_time_of_one_core() {
    let (_network, hosts) = start_hosts(1001, HostModel { cpu_scale: 1.0, ..HostModel::default() });
    let measure_ms = async || {
        sleep(IDLE_TIME).await;
        let start = Instant::now();
        join_all(hosts[1..].iter().map(|host| send_request(&hosts[0], host))).await;
        start.elapsed().as_millis()
    };
    // The sender spends 290 µs before each handshake leaves, and 8 µs on each later request.
    // The clock has a resolution of 1 ms.
    let (cold_ms, warm_ms) = (measure_ms().await, measure_ms().await);
    assert!(
        (390..=400).contains(&cold_ms) && (108..=109).contains(&warm_ms),
        "{cold_ms} {warm_ms}"
    );
}

#[tokio::test(start_paused = true)]
async fn an_evicted_session_costs_another_handshake() {
    for (peer_count, expected_datagrams) in [(3, 2), (4, 4)] {
        let model = HostModel { session_capacity: 3, ..HostModel::default() };
        let (network, hosts) = start_hosts(1 + peer_count, model);
        for host in &hosts[1..] {
            send_request(&hosts[0], host).await.unwrap();
        }
        let before = network.get_traffic().datagrams;
        send_request(&hosts[0], &hosts[1]).await.unwrap();
        assert_eq!(network.get_traffic().datagrams - before, expected_datagrams);
    }
}

#[tokio::test(start_paused = true)]
async fn a_burst_beyond_the_event_queue_gets_empty_responses() {
    let model = HostModel { cpu_scale: 1.0, ..HostModel::default() };
    for (sender_count, expected_empty) in [(100, 0), (120, 20)] {
        let results = send_burst(sender_count, model).await;
        assert_eq!(results.iter().filter(|r| **r == Ok(Vec::new())).count(), expected_empty);
    }
}

#[tokio::test(start_paused = true)]
async fn a_burst_beyond_the_socket_buffer_is_dropped() {
    let model =
        HostModel { cpu_scale: 1.0, receive_buffer_size: 10 * 1280, ..HostModel::default() };
    // One datagram is being processed while ten wait.
    assert_eq!(send_burst(30, model).await.iter().filter(|result| result.is_ok()).count(), 11);
}
