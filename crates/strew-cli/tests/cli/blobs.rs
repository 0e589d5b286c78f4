//! `strew blob`.

use std::{
    fs,
    io::{self, Write},
    net::TcpStream,
};

use strew::{Bytes, Key};
use strew_das::{BLOB_BYTES, Blob};
use strew_node::{
    DiskStore, Hex, KindName, Text,
    rpc::{
        self, BlobParts, BlobsClient, BlocksClient, CellParts, Code, GetResult, Options,
        StrewClient,
    },
};
use tempfile::tempdir;

use crate::harness::{
    Process, assert_fails, call_node, damage_files, expect_stdout, generate_bytes,
    parse_json_output, wait_until,
};

fn generate_blob(seed: u64) -> Vec<u8> {
    let mut blob = generate_bytes(BLOB_BYTES, seed).to_vec();
    blob.iter_mut().step_by(32).for_each(|first| *first = 0);
    blob
}

#[test]
fn blob_is_published_sampled_pinned_and_read() {
    let net = Process::start_testnet(6);
    let (first, second) = (net.get_startup_field("/rpc/0"), net.get_startup_field("/rpc/1"));
    let mut blob = generate_blob(1);
    let hex: String = blob.iter().map(|byte| format!("{byte:02X}")).collect();
    let commitment = expect_stdout(call_node(
        first,
        "blob put - --replicas 1",
        format!("0x{hex}\r\n").as_bytes(),
    ));
    assert_eq!(commitment.len(), 98);
    assert_eq!(
        parse_json_output(&call_node(
            second,
            &format!("blob sample {commitment} --json --timeout 30s"),
            b""
        ))["status"],
        "available"
    );
    assert_eq!(call_node(second, &format!("blob get {commitment}"), b"").stdout, blob);
    let key =
        expect_stdout(call_node(second, &format!("blob pin {commitment} --cells 3,100"), b""));
    assert_eq!(
        [first, second].map(|node| expect_stdout(call_node(node, "pins", b""))),
        [128, 2].map(|n| format!("{key}  {n} samples"))
    );

    let other = "ab".repeat(48);
    assert_fails(&call_node(second, &format!("blob get {other}"), b""), 3, "has 0 cells");
    assert_fails(&call_node(second, &format!("blob sample {other}"), b""), 3, "over half");
    assert_fails(&call_node(first, "blob put -", &blob[1..]), 2, "131072 bytes, not 131071");
    blob[320] = 0xff;
    assert_fails(&call_node(first, "blob put -", &blob), 2, "field element 10, at byte 320");
}

#[tokio::test]
async fn pin_recovers_missing_cells_and_accepts_pasted_flags() {
    let (net, cells) = (Process::start_testnet(3), Blob::new(generate_blob(1)).unwrap().cells());
    let (url, commitment) = (net.get_startup_field("/rpc/0"), cells[0].commitment());
    let client = rpc::connect(url, None).unwrap();
    client.put_cells(cells[1..].iter().map(CellParts::from).collect(), None).await.unwrap();
    for (flag, sample_count) in [("", 128), ("--cells 0-3,,100,", 5)] {
        let key = expect_stdout(call_node(url, &format!("blob pin {commitment} {flag}"), b""));
        assert_eq!(
            expect_stdout(call_node(url, "pins", b"")),
            format!("{key}  {sample_count} samples")
        );
    }
    for cells in [",", "128", "5-3", "0-300", "x"] {
        assert_fails(
            &call_node(url, &format!("blob pin {commitment} --cells {cells}"), b""),
            2,
            "--cells",
        );
    }
    let sample = format!("blob sample {commitment} --timeout 30s --confidence");
    assert!(
        expect_stdout(call_node(url, &format!("{sample} 99.9%"), b"")).starts_with("available")
    );
    assert_fails(&call_node(url, &format!("{sample} 99.9"), b""), 2, "--confidence");
}

#[test]
fn put_reads_beacon_json_and_refuses_truncated_hex() {
    let (net, blob) = (Process::start_testnet(3), generate_blob(1));
    let put_blob = |text: &str| {
        call_node(net.get_startup_field("/rpc/0"), "blob put - --no-pin", text.as_bytes())
    };
    let hex = serde_json::to_string(&Hex(blob.clone())).unwrap();
    assert_fails(&put_blob(&hex[3..][..BLOB_BYTES]), 2, "262144 digits, not 131072");
    let sidecars = |count| {
        format!(r#"{{"data":[{}]}}"#, vec![format!(r#"{{"blob":{hex}}}"#); count].join(","))
    };
    assert_fails(&put_blob(&sidecars(6)), 2, "the JSON has 6 blobs");
    assert_eq!(
        expect_stdout(put_blob(&sidecars(1))),
        Blob::new(blob).unwrap().compute_commitment().to_string()
    );
}

#[tokio::test]
async fn refused_blob_is_not_published() {
    let (net, directory) = (Process::start_testnet(3), tempdir().unwrap());
    let blobs = [1, 2, 3].map(generate_blob);
    let cells = blobs.clone().map(|blob| Blob::new(blob).unwrap().cells());
    let commitments = cells.each_ref().map(|cells| cells[0].commitment());
    // Blob 0 is denied by its key, blob 1 by the key of its cell 5, and blob 2 is allowed.
    let (blob_key, cell_key) = (commitments[0].compute_key(), commitments[1].compute_cell_key(5));
    let flags = format!(
        "--client-only --deny {blob_key} --deny {cell_key} --bootnode {}",
        net.get_startup_field("/bootnodes/0")
    );
    let node = Process::start_node(directory.path(), &flags);
    let client = rpc::connect(node.get_startup_field("/rpc"), None).unwrap();
    let cell_options = Some(Options { kind: KindName::Cell, ..Options::default() });
    for index in 0..2 {
        assert_fails(&node.call("blob put - --no-pin", &blobs[index]), 2, "denies");
        let (batch, cell) =
            (vec![Hex(blobs[2].clone()), Hex(blobs[index].clone())], &cells[index][5]);
        for result in [
            client.put_blobs(batch, None).await.map(drop),
            client
                .put_cells(vec![CellParts::from(&cells[2][5]), CellParts::from(cell)], None)
                .await,
            client.put(vec![Hex(Bytes::from(cell.clone()).into())], cell_options).await.map(drop),
            client.repair_blob(Text(commitments[index]), None).await.map(drop),
        ] {
            let is_refused = matches!(&result, Err(rpc::ClientError::Call(error)) if error.code() == Code::Refused as i32);
            assert!(is_refused, "{result:?}");
        }
    }
    assert_fails(&node.call("blob put -", &blobs[2]), 2, "client-only");

    let keys: [Text<Key>; 3] = commitments.map(|commitment| Text(commitment.compute_cell_key(5)));
    let reader = rpc::connect(net.get_startup_field("/rpc/0"), None).unwrap();
    assert_eq!(
        reader.get(keys.into(), cell_options).await.unwrap(),
        [const { GetResult::NotThere }; 3]
    );
}

#[tokio::test]
async fn get_returns_correct_blob_after_bit_flip_in_database() {
    let (net, directory, blob) = (Process::start_testnet(2), tempdir().unwrap(), generate_blob(1));
    let bootnode = format!("--bootnode {}", net.get_startup_field("/bootnodes/0"));
    let node = Process::start_node(directory.path(), &bootnode);
    node.wait_for_peers(2);
    let commitment = expect_stdout(node.call("blob put - --no-pin", &blob));
    drop(node);
    // Closing the store moves the values from the journal to their files.
    let path = directory.path().join("store");
    DiskStore::open(&path, u64::MAX).unwrap().close().await.unwrap();

    let node = Process::start_node(directory.path(), &bootnode);
    assert!(damage_files(&path, &blob[100_001..100_032]) > 0);
    assert!(node.call(&format!("blob get {commitment}"), b"").stdout == blob);
}

fn fetch_metrics(url: &str) -> String {
    let mut stream = TcpStream::connect(url.trim_start_matches("http://")).unwrap();
    stream.write_all(b"GET /metrics HTTP/1.0\r\nHost: localhost\r\n\r\n").unwrap();
    io::read_to_string(stream).unwrap()
}

#[test]
fn trusted_setup_is_loaded_before_first_blob() {
    let directory = tempdir().unwrap();
    let (net, node) = (Process::start_testnet(2), Process::start_node(directory.path(), ""));
    for url in [net.get_startup_field("/rpc/0"), node.get_startup_field("/rpc")] {
        wait_until(|| fetch_metrics(url).contains("strew_kzg_setup_seconds"));
    }
}

#[tokio::test]
async fn block_is_published_sampled_and_read_by_columns_and_versioned_hash() {
    let (net, directory) = (Process::start_testnet(4), tempdir().unwrap());
    let (builder, sampler) = (net.get_startup_field("/rpc/0"), net.get_startup_field("/rpc/1"));
    let (path, blob) = (directory.path().join("blob"), generate_blob(1));
    fs::write(&path, &blob).unwrap();
    let line =
        expect_stdout(call_node(builder, &format!("blob put-block {}", path.display()), b""));
    let (commitment, hash) = line.split_once("  ").unwrap();
    let call = |arguments: &str, block: &str| {
        call_node(sampler, &format!("blob {arguments} --block {block}"), b"")
    };
    assert!(expect_stdout(call("sample-block --timeout 30s", commitment)).starts_with("available"));
    assert_eq!(call(&format!("get-by-hash {hash}"), commitment).stdout, blob);

    // A second block has that blob twice, once with the proofs that its columns carry.
    let columns =
        parse_json_output(&call("get-columns --columns 0-127 --json --timeout 30s", commitment));
    let read_proof =
        |index: usize| serde_json::from_value(columns[index]["cells"][0]["proof"].clone()).unwrap();
    let plain = BlobParts { blob: Hex(blob), commitment: None, proofs: None };
    let proven = BlobParts {
        commitment: Some(Text(commitment.parse().unwrap())),
        proofs: Some((0..128).map(read_proof).collect()),
        ..plain.clone()
    };
    let (client, block) =
        (rpc::connect(builder, None).unwrap(), format!("{commitment},{commitment}"));
    assert_fails(&call("sample-block --timeout 1s", &block), 3, "have not been found");
    assert!(
        client.put_block(vec![BlobParts { proofs: None, ..proven.clone() }], None).await.is_err()
    );
    let pin = Some(rpc::Options { pin: true, ..Default::default() });
    let error = client.put_block(vec![proven.clone()], pin).await.unwrap_err();
    assert!(error.to_string().contains("cannot be pinned"), "{error}");
    client.put_block(vec![proven, plain], None).await.unwrap();
    assert_eq!(
        expect_stdout(call("get-columns --columns 5 --timeout 30s", &block)),
        "column 5: 2 cells verified"
    );
    assert_fails(&call(&format!("get-by-hash {}", "01".repeat(32)), &block), 2, "no commitment");
}
