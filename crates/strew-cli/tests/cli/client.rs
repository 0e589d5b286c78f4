//! The commands and the RPC methods, against `testnet up`.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
};

use strew::{Key, Kind};
use strew_node::{
    Hex, Text,
    rpc::{self, ClientError, Code, GetResult, Options, StrewClient},
};

use crate::harness::{
    Process, assert_fails, build_command, call_node, expect_stdout, generate_bytes,
    parse_json_output, wait_until,
};

#[test]
fn file_put_through_one_node_is_read_through_another() {
    let (net, directory) = (Process::start_testnet(20), tempfile::tempdir().unwrap());
    let (first, second, output_path) = (
        net.get_startup_field("/rpc/0"),
        net.get_startup_field("/rpc/1"),
        directory.path().join("out"),
    );
    // A pin has the root and the data shards of each layer.
    for (len, pinned_count) in [(0, 1), (1, 1), (2_500_000, 1 + 2298 + 102 + 5)] {
        let file = generate_bytes(len, 1);
        let key = expect_stdout(call_node(first, "put -", &file));
        assert_eq!(key, key.parse::<Key>().unwrap().to_string());
        assert_eq!(call_node(second, &format!("get {key}"), b"").stdout, file);
        let quoted_key = format!(" \"{}\" ", key[2..].to_uppercase());
        assert_eq!(
            expect_stdout(
                build_command(&format!("get --rpc {second} -o"))
                    .arg(&output_path)
                    .arg(quoted_key)
                    .output()
                    .unwrap()
            ),
            ""
        );
        assert_eq!(fs::read(&output_path).unwrap(), file);

        let range = call_node(second, &format!("get {key} --offset {} --length 1MB", len / 2), b"");
        assert_eq!(range.stdout, file[len / 2..len.min(len / 2 + 1_000_000)]);
        assert_fails(
            &call_node(second, &format!("get {key} --offset 3MB"), b""),
            2,
            "the offset is 3000000",
        );
        let check =
            parse_json_output(&call_node(second, &format!("check {key} --repair --json"), b""));
        assert_eq!(
            (&check["size"], &check["presentSamples"]),
            (&len.into(), &strew::file_samples(len as u64).into())
        );

        assert_eq!(parse_json_output(&call_node(first, "pins --json", b""))[0]["key"], key);
        expect_stdout(call_node(second, &format!("pin {key}"), b""));
        assert_eq!(
            expect_stdout(call_node(second, "pins", b"")),
            format!("{key}  {pinned_count} samples")
        );
        for node in [first, second] {
            expect_stdout(call_node(node, &format!("unpin {key}"), b""));
            assert_fails(&call_node(node, &format!("unpin {key}"), b""), 3, "not pinned");
        }
    }
    expect_stdout(call_node(first, "put - --no-pin", b"loose"));
    assert_eq!(expect_stdout(call_node(first, "pins", b"")), "");
    assert_eq!(expect_stdout(call_node(first, "peers", b"")).lines().count(), 19);
    assert!(
        expect_stdout(call_node(first, "status", b""))
            .contains(net.get_startup_field("/bootnodes/0"))
    );
}

#[tokio::test]
async fn failed_get_preserves_existing_output_file() {
    let (net, directory) = (Process::start_testnet(5), tempfile::tempdir().unwrap());
    let (node, output_path) = (net.get_startup_field("/rpc/0"), directory.path().join("out"));
    let get = |key: Key, extra_flags: &str| {
        build_command(&format!("get {key} {extra_flags} --rpc {node} -o"))
            .arg(&output_path)
            .output()
            .unwrap()
    };
    fs::write(&output_path, "old").unwrap();
    // A file of two batches, which lacks one shard too many of a stripe of the second.
    let content = generate_bytes(9_300_000, 1);
    let mut samples = strew::cut_file(&content);
    let first_index = samples
        .iter()
        .position(|shard| shard[1..].starts_with(&content[65 * 128 * strew::FILE_CHUNK..][..64]))
        .unwrap();
    let (lost, root) = (samples[first_index].clone(), samples.last().unwrap().clone());
    samples.drain(first_index..first_index + 65);
    let values = samples.iter().map(|sample| Hex(sample.to_vec())).collect();
    let single_replica = Options { replicas: 1.try_into().ok(), ..Options::default() };
    rpc::connect(node, None).unwrap().put(values, Some(single_replica)).await.unwrap();

    let key = |value: &[u8]| Key::new(Kind::CONTENT, value);
    assert_fails(&get(key(&root), ""), 3, &format!("{} is not in the network", key(&lost)));
    assert_fails(&call_node(node, &format!("check {}", key(&root)), b""), 3, "too little");
    assert_fails(&get(key(&root), "--max-size 1mb"), 2, "the limit is 1000000");
    assert_fails(&get(key(&samples[0]), ""), 2, "not part of a well-formed file");
    assert_eq!(
        (fs::read(&output_path).unwrap(), fs::read_dir(&directory).unwrap().count()),
        (b"old".into(), 1)
    );

    assert_fails(&call_node(node, "put - --replicas 6", b"x"), 1, "too few copies");
    assert_fails(&call_node(node, "put no-such-file", b""), 2, "cannot read \"no-such-file\"");
    let node = node.to_owned();
    drop(net);
    assert_fails(&call_node(&node, "status", b""), 4, "cannot call the node");
}

#[tokio::test(flavor = "multi_thread")]
async fn rpc_puts_gets_and_provides_samples() {
    let net = Process::start_testnet(30);
    let [first, second] =
        ["/rpc/0", "/rpc/1"].map(|url| rpc::connect(net.get_startup_field(url), None).unwrap());
    let pin = Some(Options { pin: true, ..Options::default() });
    let put_results = first.put(vec![Hex(b"one".into()), Hex(vec![])], pin).await.unwrap();
    let (stored_key, other) = (put_results[0].key.unwrap(), Text(Key([7; 32])));
    assert_eq!((put_results[1].copies.len(), first.pins().await.unwrap().len()), (3, 2));
    assert_eq!(
        second.get(vec![stored_key, other], None).await.unwrap(),
        [GetResult::Found(Hex(b"one".into())), GetResult::NotThere]
    );

    first.provide(vec![other], Some(vec![3, 200])).await.unwrap();
    let find = || {
        tokio::runtime::Handle::current()
            .block_on(second.find_providers(vec![stored_key, other], None))
            .unwrap()
    };
    let found = tokio::task::block_in_place(|| {
        wait_until(|| find().iter().all(|providers| providers.len() == 1));
        find()
    });
    assert_eq!((&found[0][0].blocks, &found[1][0].blocks), (&None, &Some(vec![3, 200])));

    let get_code = |error| match error {
        ClientError::Call(error) => (error.code(), error.data().is_some()),
        other => panic!("{other}"),
    };
    let too_large = first.put(vec![Hex(vec![0; strew::MAX_VALUE + 1])], None).await;
    assert_eq!(get_code(too_large.unwrap_err()), (Code::Incomplete as i32, true));
    // A lost chunk must not produce a file with a gap.
    let id = first.begin_file(None).await.unwrap();
    assert_eq!(
        get_code(first.append_file(id, 5, Hex(vec![1])).await.unwrap_err()).0,
        Code::InvalidParams as i32
    );
    assert!(first.finish_file(id).await.is_err());
}

#[test]
fn server_exposes_metrics_and_rejects_browser_requests() {
    let net = Process::start_testnet(5);
    let address = net.get_startup_field("/rpc/0").trim_start_matches("http://");
    expect_stdout(call_node(address, "put -", b"counted"));
    let fetch = |headers: &str| {
        let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
        write!(stream, "GET /metrics HTTP/1.1\r\n{headers}\r\nConnection: close\r\n\r\n").unwrap();
        stream.read_to_string(&mut response).unwrap();
        response
    };
    let metrics = fetch("Host: localhost");
    assert!(
        metrics.contains("strew_put_samples_total{result=\"placed\"} 1")
            && metrics.contains("strew_peers_alive 4"),
        "{metrics}"
    );
    for rejected_headers in
        ["Host: rebound.example", "Host: localhost\r\nOrigin: http://page.example"]
    {
        assert!(fetch(rejected_headers).starts_with("HTTP/1.1 403"));
    }
}
