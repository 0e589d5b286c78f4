//! `strew node`, as processes.

use std::{
    fs, net::UdpSocket, os::unix::fs::PermissionsExt, path::Path, process::Command, time::Duration,
};

use strew::{Key, Kind, Peer, SampleStore};
use strew_node::{
    DiskStore, Hex, Text,
    rpc::{self, Options, StrewClient},
};
use tempfile::tempdir;

use crate::harness::{
    Process, assert_fails, build_loopback_node_command, damage_files, expect_stdout,
    generate_bytes, parse_json_output, wait_until,
};

/// Sends a signal, and returns whether the process then exits with 0.
fn stop_with_signal(process: &mut Process, name: &str) -> bool {
    assert!(
        Command::new("sh")
            .arg("-c")
            .arg(format!("kill -{name} {}", process.child.id()))
            .status()
            .unwrap()
            .success()
    );
    process.child.wait().unwrap().success()
}

fn get_node_id(node: &Process) -> strew::NodeId {
    *node.get_startup_field("/enr").parse::<Peer>().unwrap().id()
}

fn assert_start_fails(directory: &Path, options: &str, cause: &str) {
    assert_fails(&build_loopback_node_command(directory, options).output().unwrap(), 2, cause);
}

#[tokio::test(flavor = "multi_thread")]
async fn acknowledged_data_survives_twenty_kills() {
    let (net, directory) = (Process::start_testnet(2), tempdir().unwrap());
    let sender = rpc::connect(net.get_startup_field("/rpc/0"), None).unwrap();
    let (mut acknowledged, mut pinned, mut ids) = (Vec::new(), Vec::new(), Vec::new());
    for round in 0..20 {
        let bootnode = if round == 0 {
            format!("--bootnode {}", net.get_startup_field("/bootnodes/0"))
        } else {
            String::new()
        };
        let mut node =
            Process::start_node(directory.path(), &format!("--accept content {bootnode}"));
        node.wait_for_peers(2);
        // Peers are durable a second after the first contact.
        tokio::time::sleep(Duration::from_secs(if round == 0 { 2 } else { 0 })).await;
        ids.push(get_node_id(&node));
        let client = rpc::connect(node.get_startup_field("/rpc"), None).unwrap();
        let pins = client.pins().await.unwrap();
        assert!(pinned.iter().all(|key| pins.iter().any(|pin| pin.key == *key)), "round {round}");

        // Both loops write until the node is killed. With three replicas it is sent every sample.
        let options = Options { timeout_ms: Some(500), ..Options::default() };
        let values = |batch: u64, count| {
            Vec::from_iter(
                (0..count).map(|i| Hex(generate_bytes(700, round << 32 | batch << 16 | i).into())),
            )
        };
        let (samples, pins) = (tokio::sync::Notify::new(), tokio::sync::Notify::new());
        let put = async {
            for batch in 0..1000 {
                let (put_results, is_complete) =
                    match sender.put(values(batch, 100), Some(options)).await {
                        Ok(put_results) => (put_results, true),
                        Err(rpc::ClientError::Call(error)) => {
                            (serde_json::from_str(error.data().unwrap().get()).unwrap(), false)
                        }
                        Err(error) => panic!("{error}"),
                    };
                let is_held = |sample: &&rpc::PutResult| {
                    sample.copies.iter().any(|lease| lease.node_id.0 == ids[0])
                };
                acknowledged
                    .extend(put_results.iter().filter(is_held).map(|sample| sample.key.unwrap().0));
                match is_complete {
                    true => samples.notify_one(),
                    false if client.node_info().await.is_err() => break,
                    false => {}
                }
            }
        };
        let pin = async {
            for batch in 1000..2000 {
                let Ok(put_results) = client
                    .put(values(batch, 3), Some(Options { pin: true, ..Options::default() }))
                    .await
                else {
                    break;
                };
                pinned.extend(put_results.iter().map(|sample| sample.key.unwrap()));
                pins.notify_one();
            }
        };
        let kill = async {
            let started = async { tokio::join!(samples.notified(), pins.notified()) };
            tokio::time::timeout(Duration::from_secs(30), started).await.unwrap();
            tokio::time::sleep(Duration::from_millis(3 * round)).await;
            node.child.kill().unwrap();
        };
        tokio::join!(put, pin, kill);
    }
    assert!(ids.iter().all(|id| *id == ids[0]) && acknowledged.len() >= 2000 && pinned.len() >= 60);
    let store = DiskStore::open(&directory.path().join("store"), u64::MAX).unwrap();
    acknowledged.extend(pinned.iter().map(|key| key.0));
    let values = store.get(&acknowledged, std::time::SystemTime::now()).await.unwrap();
    assert!(
        values
            .iter()
            .zip(&acknowledged)
            .all(|(value, key)| value.as_ref().is_some_and(|v| Key::new(Kind::CONTENT, v) == *key))
    );
}

#[tokio::test]
async fn clean_exit_preserves_key_pins_and_records() {
    let ([a, b], key) = ([(); 2].map(|()| tempdir().unwrap()), Text(Key([7; 32])));
    let mut first = Process::start_node(a.path(), "");
    let mut second = Process::start_node(
        b.path(),
        &format!("--bootnode {}", &first.get_startup_field("/enr")[4..]),
    );
    second.wait_for_peers(1);
    let file = expect_stdout(second.call("put - --replicas 2", &generate_bytes(50_000, 1)));
    let connect = |node: &Process| rpc::connect(node.get_startup_field("/rpc"), None).unwrap();
    connect(&second).provide(vec![key], None).await.unwrap();
    // A node omits itself from its own result, so this is the record that the first node holds.
    for _ in 0..600 {
        if !connect(&first).find_providers(vec![key], None).await.unwrap()[0].is_empty() {
            break;
        }
    }
    tokio::time::sleep(Duration::from_millis(200)).await;
    let before = get_node_id(&second);
    assert!(stop_with_signal(&mut second, "TERM") && stop_with_signal(&mut first, "INT"));
    assert_eq!(
        fs::metadata(b.path().join("node.key")).unwrap().permissions().mode() & 0o777,
        0o600
    );

    let first = Process::start_node(a.path(), "");
    let short_timeout = Some(Options { timeout_ms: Some(100), ..Options::default() });
    assert_eq!(
        connect(&first).find_providers(vec![key], short_timeout).await.unwrap()[0][0].node_id.0,
        before
    );
    drop(first);
    let second = Process::start_node(b.path(), "");
    assert_eq!(
        (get_node_id(&second), &parse_json_output(&second.call("pins --json", b""))[0]["key"]),
        (before, &file.as_str().into())
    );
    assert_eq!(second.call(&format!("get {file}"), b"").stdout, generate_bytes(50_000, 1));
}

#[test]
fn node_joins_ipv6_bootnode_that_starts_later() {
    let loopback = if UdpSocket::bind("[::1]:0").is_ok() { "[::1]" } else { "127.0.0.1" };
    let [a, b] = [(); 2].map(|()| tempdir().unwrap());
    let enr = Process::start_node(a.path(), &format!("--listen {loopback}:0"))
        .get_startup_field("/enr")
        .to_owned();
    let address = enr.parse().map(|peer: Peer| peer.udp6().or(peer.udp4()).unwrap()).unwrap();
    let joiner = Process::start_node(b.path(), &format!("--listen {loopback}:0 --bootnode {enr}"));
    assert_fails(&joiner.call("put - --replicas 2 --no-pin", b"too early"), 1, "too few");
    let _bootnode = Process::start_node(a.path(), &format!("--listen {address}"));
    joiner.wait_for_peers(1);
    expect_stdout(joiner.call("put - --replicas 2", b"now"));
}

#[test]
fn settings_files_accept_bom_and_crlf() {
    let (net, directory) = (Process::start_testnet(2), tempdir().unwrap());
    let write = |name: &str, text: &str| fs::write(directory.path().join(name), text).unwrap();
    let denied = Key::new(Kind::CONTENT, &strew::cut_file(&"unwanted".into())[0]);
    write(
        "denied",
        &format!("\u{feff}# keys\r\n\r\n \"{}\" # this one\r\n", denied.to_string().to_uppercase()),
    );
    write("token", "0123456789abcdef\r\n");
    let bootnode = net.get_startup_field("/bootnodes/0");
    write(
        "strew.toml",
        &format!(
            "\u{feff}storage = \"2 kb\"\r\ndeny-file = \"denied\"\r\nrpc-token-file = \"token\"\r\nbootnode = [\"{bootnode}\"]\r\n"
        ),
    );
    let node = Process::start_node(
        &directory.path().join("data"),
        &format!("--config {}", directory.path().join("strew.toml").display()),
    );
    assert_fails(&node.call("status", b""), 4, "401");
    let call = |arguments: &str, input: &[u8]| {
        node.call(
            &format!("{arguments} --token-file {}", directory.path().join("token").display()),
            input,
        )
    };
    wait_until(|| parse_json_output(&call("status --json", b""))["peers"] == 2);
    assert_eq!(parse_json_output(&call("status --json", b""))["capacity"], 2000);
    assert_fails(&call(&format!("get {denied}"), b""), 2, "denies");
    wait_until(|| {
        crate::harness::call_node(net.get_startup_field("/rpc/0"), "put - --no-pin", b"wanted")
            .status
            .success()
    });
    assert_fails(
        &crate::harness::call_node(net.get_startup_field("/rpc/0"), "put - --no-pin", b"unwanted"),
        1,
        "refuse it",
    );
    assert_fails(
        &call("put - --replicas 2", &generate_bytes(5000, 1)),
        1,
        "the local store is full",
    );
}

#[test]
fn client_only_node_puts_and_stores_nothing() {
    let (net, directory) = (Process::start_testnet(3), tempdir().unwrap());
    let node = Process::start_node(
        directory.path(),
        &format!("--client-only --bootnode {}", net.get_startup_field("/bootnodes/0")),
    );
    assert_fails(&node.call("put -", b"file"), 2, "client-only");
    let key = expect_stdout(node.call("put - --no-pin", b"file"));
    assert_eq!(expect_stdout(node.call(&format!("get {key}"), b"")), "file");
    assert_eq!(parse_json_output(&node.call("status --json", b""))["samples"], 0);
}

#[test]
fn start_failure_reports_cause_and_modifies_no_file() {
    let directory = tempdir().unwrap();
    let (path, mut running) = (directory.path(), Process::start_node(directory.path(), ""));
    assert_start_fails(path, "", "another node is using it");
    assert!(stop_with_signal(&mut running, "TERM"));
    assert_start_fails(path, "--rpc 0.0.0.0:0", "needs --rpc-token-file");
    assert_start_fails(path, "--listen 127.0.0.1:0 --listen 127.0.0.2:0", "one IPv4 and one IPv6");
    assert_start_fails(path, "--bootnode enr:-AAAA", "not a valid ENR");
    fs::write(path.join("typo.toml"), "storrage = 1").unwrap();
    assert_start_fails(
        path,
        &format!("--config {}", path.join("typo.toml").display()),
        "unknown field `storrage`",
    );
    fs::write(path.join("node.key"), "garbage").unwrap();
    assert_start_fails(path, "", "not a secp256k1 key");
    assert_eq!(fs::read(path.join("node.key")).unwrap(), b"garbage");
}

#[test]
#[cfg(target_os = "linux")]
fn failed_write_stops_node_without_data_loss() {
    let (net, directory) = (Process::start_testnet(3), tempdir().unwrap());
    let node = build_loopback_node_command(
        directory.path(),
        &format!("--bootnode {}", net.get_startup_field("/bootnodes/0")),
    );
    let mut limited = Command::new("sh");
    limited
        .args(["-c", "trap '' XFSZ; exec \"$0\" \"$@\""])
        .arg(node.get_program())
        .args(node.get_args());
    let mut node = Process::start(limited.stderr(std::process::Stdio::piped()));
    node.wait_for_peers(3);
    let key = expect_stdout(node.call("put -", b"before"));
    // The limit is set only now, since the journal is preallocated at the start.
    let arguments = [format!("--pid={}", node.child.id()), "--fsize=1000000".into()];
    assert!(Command::new("prlimit").args(arguments).status().unwrap().success());
    assert!(!node.call("put - --replicas 1", &generate_bytes(5_000_000, 1)).status.success());
    let error = std::io::read_to_string(node.child.stderr.take().unwrap()).unwrap();
    assert!(
        node.child.wait().unwrap().code() == Some(1) && error.contains("store\": the disk is full"),
        "{error}"
    );
    drop(net);
    let node = Process::start_node(directory.path(), "");
    assert_eq!(expect_stdout(node.call("pins", b"")), format!("{key}  1 samples"));
    assert_eq!(expect_stdout(node.call(&format!("get {key}"), b"")), "before");
}

#[tokio::test]
async fn damaged_index_stops_node_without_panic() {
    let directory = tempdir().unwrap();
    let path = directory.path().join("store");
    let (store, now) = (DiskStore::open(&path, u64::MAX).unwrap(), std::time::SystemTime::now());
    let samples = Vec::from_iter(
        (0..500)
            .map(|seed| generate_bytes(500, seed))
            .map(|value| (Key::new(Kind::CONTENT, &value), value)),
    );
    let key = samples[0].0;
    store.put(samples, now + Duration::from_secs(3600), now).await.unwrap();
    store.close().await.unwrap();

    let mut command = build_loopback_node_command(directory.path(), "--accept content");
    let mut node = Process::start(command.stderr(std::process::Stdio::piped()));
    assert!(damage_files(&path, &key.0[8..]) > 0);
    assert!(!node.call(&format!("get {key}"), b"").status.success());
    wait_until(|| node.child.try_wait().unwrap().is_some());
    let log = std::io::read_to_string(node.child.stderr.take().unwrap()).unwrap();
    assert_eq!(node.child.wait().unwrap().code(), Some(1), "{log}");
    assert!(log.contains("it is damaged") && !log.contains("panicked"), "{log}");
}

#[tokio::test]
async fn expired_samples_are_removed_at_start_and_when_due() {
    let (net, directory) = (Process::start_testnet(2), tempdir().unwrap());
    let store = DiskStore::open(&directory.path().join("store"), u64::MAX).unwrap();
    let (sample, past) = ((Key::new(Kind::CONTENT, b"old"), "old".into()), std::time::UNIX_EPOCH);
    store.put(vec![sample], past, past).await.unwrap();
    store.close().await.unwrap();

    let flags = format!("--accept content --bootnode {}", net.get_startup_field("/bootnodes/0"));
    let node = Process::start_node(directory.path(), &flags);
    let is_empty = || parse_json_output(&node.call("status --json", b""))["samples"] == 0;
    wait_until(is_empty);
    node.wait_for_peers(2);
    expect_stdout(node.call("put - --no-pin --replicas 3 --lease 1s", b"new"));
    wait_until(is_empty);
}
