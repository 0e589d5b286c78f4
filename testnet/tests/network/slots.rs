//! Whole slots on the simulator.

use clap::{Args, Command, FromArgMatches};
use strew_testnet::slot::{SlotReport, SlotRun};

fn run_slot(flags: &str) -> SlotReport {
    let command = SlotRun::augment_args(Command::new("slot").no_binary_name(true));
    let matches = command.get_matches_from(flags.split(' ').chain(["--earlier-slots", "0"]));
    SlotRun::from_arg_matches(&matches).unwrap().run_experiment().unwrap()
}

#[test]
fn every_node_completes_and_late_header_adds_no_more_than_its_delay() {
    let [prompt, late] =
        [0, 500].map(|delay| run_slot(&format!("--nodes 60 --blobs 9 --header-delay-ms {delay}")));
    assert_eq!([prompt.sampling.completed, late.sampling.completed], [59; 2]);
    assert!(late.publish_ms.is_some());
    assert!(late.sampling.p50_ms.unwrap() <= prompt.sampling.p50_ms.unwrap() + 500.0);
}

#[test]
fn every_live_node_completes_with_crashes_and_loss() {
    let sampling = run_slot("--nodes 100 --blobs 7 --crash-before 0.2 --loss 0.03").sampling;
    assert_eq!((sampling.completed, sampling.nodes), (79, 79));
}

#[test]
fn share_of_complete_samplers_follows_withheld_columns() {
    let sampling = run_slot("--nodes 200 --blobs 1 --withhold 0.125").sampling;
    let probability: f64 =
        (0..8).map(|drawn| f64::from(112 - drawn) / f64::from(128 - drawn)).product();
    let mean = probability * sampling.nodes as f64;
    let deviation = (mean * (1.0 - probability)).sqrt();
    assert!((sampling.completed as f64 - mean).abs() < 3.0 * deviation, "{sampling:?}");
    assert_eq!(sampling.p99_ms, None);
}

#[test]
fn baselines_complete_and_gossipsub_receives_duplicates() {
    let run_strategy = |strategy| run_slot(&format!("--nodes 150 --blobs 2 --strategy {strategy}"));
    let [recursive, gossip, batch] =
        ["recursive", "gossipsub", "gossipsub --batch-publish"].map(run_strategy);
    for report in [&recursive, &gossip, &batch] {
        assert_eq!(report.sampling.completed, 149);
    }
    let sampled_bytes = 8 * 2 * 2144;
    assert!(gossip.bytes.node_received_mean > 3 * sampled_bytes / 2, "{:?}", gossip.bytes);
    assert!(batch.bytes.builder_sent < gossip.bytes.builder_sent);
}
