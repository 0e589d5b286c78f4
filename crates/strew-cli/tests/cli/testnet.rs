//! `strew testnet run` and `bench`.

use std::process::Output;

use serde_json::Value;

use crate::harness::{build_command, parse_json_output};

fn run_testnet(arguments: &str) -> Output {
    build_command(&format!("testnet run {arguments}")).output().unwrap()
}

#[test]
fn file_round_trips_on_800_nodes() {
    let output = run_testnet("tests/cli/testnet.rs");
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    assert!(text.contains("800 discv5 nodes") && text.contains("100.0% on the closest"), "{text}");
}

#[test]
fn json_report_has_expected_fields() {
    let output =
        run_testnet("--nodes 40 --samples 50 --replicas 2 --sample 20 --warm --relay --json");
    assert!(output.status.success());
    let report = parse_json_output(&output);
    for field in ["ms", "requests", "datagrams", "bytes", "floor_ms"] {
        assert!(report["put"][field].as_f64().unwrap() > 0.0, "{field}");
    }
    let (put, get) = (&report["put"], &report["get"]);
    assert_eq!(
        [&put["acked_copies"], &put["stored_copies"], &get["asked"], &get["found"]],
        [100, 100, 20, 20]
    );
    assert_eq!(put["on_closest"], 1.0);
    assert!(get["ms"].is_f64() && get["requests"].is_u64() && report["warm"]["open"] == 39);
}

#[test]
fn incomplete_put_or_get_fails_the_run() {
    let total_loss_output = run_testnet("--nodes 10 --samples 5 --loss 1 --simulate --json");
    assert_eq!(
        (total_loss_output.status.code(), &parse_json_output(&total_loss_output)["get"]["found"]),
        (Some(1), &0.into())
    );
    let too_few_nodes_output = run_testnet("--nodes 2 --samples 5");
    assert_eq!(too_few_nodes_output.status.code(), Some(1));
    assert!(
        String::from_utf8_lossy(&too_few_nodes_output.stderr)
            .contains("5 of 5 samples have too few copies")
    );
}

#[test]
fn invalid_input_is_rejected_with_its_cause() {
    for (arguments, cause) in [
        ("no-such-file", "cannot read \"no-such-file\""),
        ("src", "is a directory"),
        ("--nodes 0", "--nodes must be from 2"),
        ("--replicas 0", "from 1 to 65535 copies"),
        ("--samples 0", "at least 1"),
        ("--size 1048577", "at most 1048576 bytes"),
        ("--samples 99999999999", "GiB"),
        ("--loss NaN", "--loss must be from 0 to 1"),
        ("--strategy per-key --simulate", "not --simulate"),
        ("--strategy recursive --replication all --forward every", "multiplies them"),
        ("--nodes 10 --samplers 9", "--samplers must leave two"),
        ("--queue-ms 50", "--queue-ms needs"),
        ("--uplink-mbps 0", "--uplink-mbps must be from"),
        ("--geography world --latency-ms 5", "takes no --latency-ms"),
        ("--churn-hours 1 --session-hours 1", "needs --simulate"),
        ("--validator kzg", "needs --simulate"),
        ("--lie late", "--lie needs --liars"),
        ("--narrow", "--narrow needs"),
        ("--strategy libp2p --nat 0.1", "libp2p"),
        ("--strategy recursive --sybils 4", "only the iterative"),
        ("--crash-after 0.1 --slots 2", "--slots must be 1"),
        ("--csv no-such-directory/nodes.csv", "no-such-directory"),
        ("--dead 0.6 --plain 0.6", "must leave two nodes"),
    ] {
        let output = run_testnet(arguments);
        let error = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "{arguments}: {error}");
        assert!(error.contains(cause) && output.stdout.is_empty(), "{arguments}: {error}");
    }
}

#[test]
fn bench_writes_results_as_tables_json_and_html() {
    let output_directory = tempfile::tempdir().unwrap();

    let output = build_command("testnet bench --seeds 1 --only sampling --out")
        .arg(output_directory.path())
        .output()
        .unwrap();
    assert!(
        output.status.success() && String::from_utf8_lossy(&output.stdout).contains("| met "),
        "{output:?}"
    );
    let read_file = |name| std::fs::read_to_string(output_directory.path().join(name)).unwrap();
    let results: Value = serde_json::from_str(&read_file("results.json")).unwrap();
    let requests = &results["cases"][0]["runs"][0]["get"]["requests"];
    assert_eq!(results["targets"][1]["figure"]["median"].as_f64(), requests.as_f64());
    assert!(
        read_file("report.html").contains(&format!("<td>≤ 150<td>{requests}<td>met<td>1 of 1"))
    );
}
