//! Puts and gets of nodes that outlive many of their peers.

use strew_testnet::{Spec, Tables, Testnet, samples};
use tokio::time::{Duration, Instant, sleep_until};

use crate::harness::*;

#[tokio::test(start_paused = true)]
async fn puts_stay_complete_and_fast_after_most_known_peers_have_left() {
    let spec = Spec { tables: Tables::Joined, latency_ms: 5, ..Spec::simulated(24, 1) };
    let mut net = Testnet::start(&spec).await.unwrap();
    let mut durations = Vec::new();
    for round in 0..150 {
        let round_end = Instant::now() + Duration::from_secs(10);
        net.retire_host(2 + round);
        net.join_new_host(0).await.unwrap();
        let (values, start) = (samples(200, 100, round as u64), Instant::now());
        let report = net.node(0).put(values.clone(), &create_put_options(3)).await.unwrap();
        durations.push(start.elapsed());
        assert_readable(&net.node(1), &report, &values).await;
        sleep_until(round_end).await;
    }
    let sum_durations = |index: usize| durations[index..][..30].iter().sum::<Duration>();
    assert!(sum_durations(120) < sum_durations(0).mul_f32(1.5), "{durations:?}");
}
