//! The CSV files and charts of `strew testnet run` and `sweep`.

use std::{collections::HashMap, fs, path::Path, process::Output};

use crate::harness::{assert_fails, build_command, parse_json_output};

type Row = HashMap<String, String>;

fn run_in_directory(directory: &Path, arguments: &str) -> Output {
    build_command(arguments).current_dir(directory).output().unwrap()
}

fn read_rows(path: &Path) -> Vec<Row> {
    csv::Reader::from_path(path).unwrap().deserialize().collect::<Result<_, _>>().unwrap()
}

fn parse_number(row: &Row, column: &str) -> f64 {
    row[column].parse().unwrap()
}

const RUN: &str = "testnet run --simulate --nodes 60 --samples 100 --geography world --loss 0.01 \
    --uplink-mbps 20 --dead 0.1 --samplers 5 --json --csv nodes.csv --samples-csv samples.csv \
    --samplers-csv samplers.csv --charts .";

#[test]
fn run_writes_one_row_per_node_sample_and_sampler() {
    let directory = tempfile::tempdir().unwrap();
    let report = parse_json_output(&run_in_directory(directory.path(), &format!("{RUN} --seed 7")));
    let [nodes, samples, samplers] = ["nodes.csv", "samples.csv", "samplers.csv"]
        .map(|name| read_rows(&directory.path().join(name)));
    assert_eq!([nodes.len(), samples.len(), samplers.len()], [60, 100, 5]);
    let stored_bytes: f64 = nodes.iter().map(|row| parse_number(row, "stored_bytes")).sum();
    assert_eq!(stored_bytes, report["put"]["stored_bytes"]);
    assert_eq!(parse_number(&nodes[0], "put_sent_bytes"), report["put"]["origin_sent_bytes"]);
    for row in &samples {
        let [first_ms, all_ms] = ["first_copy_ms", "all_copies_ms"].map(|c| parse_number(row, c));
        assert!(first_ms <= all_ms && all_ms <= report["put"]["ms"].as_f64().unwrap(), "{row:?}");
    }
    for row in [&nodes[0], &samples[0], &samplers[0]] {
        assert_eq!((&*row["seed"], &*row["commit"]), ("7", report["commit"].as_str().unwrap()));
        assert!(row["settings"].contains("loss=0.01"), "{row:?}");
    }
}

#[test]
fn simulation_output_is_identical_for_same_seed() {
    let collect_outputs = |seed: u64| {
        let directory = tempfile::tempdir().unwrap();
        let stdout = run_in_directory(directory.path(), &format!("{RUN} --seed {seed}")).stdout;
        let names =
            ["nodes.csv", "samples.csv", "samplers.csv", "load-cdf.svg", "sampling-cdf.svg"];
        (stdout, names.map(|name| fs::read_to_string(directory.path().join(name)).unwrap()))
    };
    let first = collect_outputs(1);
    assert!(first == collect_outputs(1));
    assert!(first.1[1] != collect_outputs(2).1[1]);
}

#[test]
fn sweep_resumes_after_interruption() {
    let directory = tempfile::tempdir().unwrap();
    let arguments = "testnet sweep uplink-mbps 1,10 --strategies iterative,recursive --seeds 2 \
        --out . -- --simulate --nodes 30 --samples 100";
    let read_file = |name| fs::read_to_string(directory.path().join(name)).unwrap();
    let output = run_in_directory(directory.path(), arguments);
    assert!(output.status.success(), "{output:?}");
    let (table, rows) = (read_file("sweep.csv"), read_rows(&directory.path().join("sweep.csv")));
    let values = Vec::from_iter(rows.iter().map(|row| &*row["value"]));
    assert_eq!(values, ["1", "1", "1", "1", "10", "10", "10", "10"]);
    assert!(parse_number(&rows[0], "put.ms") > 2.0 * parse_number(&rows[4], "put.ms"));
    let chart = read_file("put.ms.svg");
    assert!(["iterative", "recursive", "Mbit/s"].iter().all(|label| chart.contains(label)));

    // The journal ends in the middle of its fourth line.
    let journal = read_file("runs.jsonl");
    let length = journal.match_indices('\n').nth(2).unwrap().0 + 100;
    fs::write(directory.path().join("runs.jsonl"), &journal[..length]).unwrap();
    let output = run_in_directory(directory.path(), arguments);
    assert!(String::from_utf8_lossy(&output.stderr).contains("3 runs were taken"), "{output:?}");
    assert_eq!(read_file("sweep.csv"), table);
}

#[test]
fn sweep_validates_all_cases_before_first_run() {
    let directory = tempfile::tempdir().unwrap();
    for (arguments, cause) in [
        ("uplink 1,2", "is no flag"),
        ("loss 0.1,2", "--loss must be from 0 to 1"),
        ("loss 0.1,0.1", "duplicate"),
        ("warm yes", "true and false"),
        ("loss 0.1 --strategies per-key -- --simulate", "not --simulate"),
    ] {
        let output = run_in_directory(directory.path(), &format!("testnet sweep {arguments}"));
        assert_fails(&output, 2, cause);
    }
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 0);
}
