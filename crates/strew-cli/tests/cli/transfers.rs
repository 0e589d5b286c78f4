//! File transfers over RPC: offsets, cancellation, expiry and the limit on their number.

use std::{
    io::{Read, Write},
    process::Stdio,
    time::Duration,
};

use jsonrpsee::{
    core::{client::ClientT, params::BatchRequestBuilder},
    rpc_params,
};
use serde_json::{Value, json};
use strew::{Key, Kind};
use strew_node::{
    Hex, Text,
    rpc::{Options, StrewClient},
};
use tokio::{task::spawn_blocking, time::sleep};

use crate::{
    fixtures::{RunningCommand, TestServer, advance_clock},
    harness::{Process, assert_fails, call_node, expect_stdout, generate_bytes},
};

const MIB: usize = 1 << 20;

fn decode_bytes(value: Value) -> Vec<u8> {
    serde_json::from_value::<Hex>(value).unwrap().0
}

async fn occupy_all_transfers(server: &TestServer) -> Vec<Value> {
    let mut ids = Vec::new();
    for _ in 0..32 {
        ids.push(server.call("beginFile", json!([])).await.unwrap());
    }
    ids
}

#[tokio::test]
async fn read_file_returns_the_bytes_at_its_offset() {
    let (server, file) = (TestServer::start().await, generate_bytes(2 * MIB + 100, 1));
    let key = Text(server.put_file(&file).await);
    let id = server.call("openFile", json!([key])).await.unwrap()["id"].take();
    let end = file.len();
    for offset in [0, 0, MIB, MIB + 7, 2 * MIB, end, end, 5, end + 1] {
        let bytes = decode_bytes(server.call("readFile", json!([id, offset])).await.unwrap());
        assert!(bytes == file[offset.min(end)..end.min(offset + MIB)], "offset {offset}");
    }

    let id = server.call("openFile", json!([key])).await.unwrap()["id"].take();
    for expected in file.chunks(MIB).chain([&[][..]]) {
        assert!(decode_bytes(server.call("readFile", json!([id])).await.unwrap()) == expected);
    }
}

#[tokio::test]
async fn failed_batch_of_reads_skips_no_data() {
    let (server, file) = (TestServer::start().await, generate_bytes(3 * MIB, 1));
    let key = Text(server.put_file(&file).await);
    let id = server.call("openFile", json!([key])).await.unwrap()["id"].take();
    // The responses exceed the limit of 64 MiB.
    let mut batch = BatchRequestBuilder::new();
    for offset in [0].into_iter().chain([MIB; 32]) {
        batch.insert("strew_readFile", rpc_params![&id, offset]).unwrap();
    }
    assert!(server.connect().batch_request::<Value>(batch).await.is_err());
    assert!(decode_bytes(server.call("readFile", json!([id, 0])).await.unwrap()) == file[..MIB]);
}

#[tokio::test]
async fn append_and_finish_can_be_retried() {
    let server = TestServer::start().await;
    let client = server.connect();
    let id = client.begin_file(None).await.unwrap();
    for (offset, data) in [(0, "ab"), (0, "ab"), (2, "cd"), (2, "cd")] {
        client.append_file(id, offset, Hex(data.into())).await.unwrap();
    }
    let expected = server.put_file(&"abcd".into()).await;
    for _ in 0..2 {
        assert_eq!(client.finish_file(id).await.unwrap().key.0, expected);
    }

    // Other bytes at the previous offset are not a retry.
    let id = client.begin_file(None).await.unwrap();
    client.append_file(id, 0, Hex("ab".into())).await.unwrap();
    assert!(client.append_file(id, 0, Hex("cd".into())).await.is_err());
}

#[tokio::test]
async fn cancel_file_ends_a_transfer_with_a_pending_call() {
    let server = TestServer::start().await;
    let client = server.connect();
    let id = client.begin_file(Some(Options { pin: true, ..Options::default() })).await.unwrap();
    client.append_file(id, 0, Hex("cancelled".into())).await.unwrap();
    let simulation = server.network.get_simulation().unwrap();
    simulation.set_filter(|_| false);
    let cancel = async {
        sleep(Duration::from_millis(100)).await;
        client.cancel_file(id).await.unwrap();
        simulation.set_filter(|_| true);
    };
    let (finished, ()) = tokio::join!(client.finish_file(id), cancel);
    assert!(finished.is_err(), "{finished:?}");
    advance_clock(20).await;
    assert!(client.pins().await.unwrap().is_empty());
}

#[tokio::test]
async fn transfer_of_a_killed_command_is_freed_within_60_seconds() {
    let (server, file) = (TestServer::start().await, generate_bytes(2 * MIB, 1));
    let key = server.put_file(&file).await;
    let mut get = RunningCommand::spawn(&mut server.build_command(&format!("get {key}")));
    let mut stdout = get.get_child().stdout.take().unwrap();
    let read = spawn_blocking(move || stdout.read_exact(&mut [0]).map(|()| stdout));
    let _stdout = read.await.unwrap().unwrap();
    for _ in 1..32 {
        server.call("beginFile", json!([])).await.unwrap();
    }
    drop(get);
    advance_clock(58).await;
    for _ in 0..32 {
        server.call("beginFile", json!([{ "timeoutMs": 1000 }])).await.unwrap();
    }
}

#[tokio::test]
async fn commands_beyond_the_transfer_limit_wait() {
    let server = TestServer::start().await;
    let ids = occupy_all_transfers(&server).await;
    let refusal = server.call("beginFile", json!([{ "timeoutMs": 50 }])).await.unwrap_err();
    assert!(refusal.to_string().contains("-39004"), "{refusal}");

    let spawn_put =
        |_| RunningCommand::spawn(server.build_command("put - --no-pin").stdin(Stdio::null()));
    let puts = Vec::from_iter((0..18).map(spawn_put));
    sleep(Duration::from_millis(500)).await;
    for id in &ids[..4] {
        server.call("cancelFile", json!([id])).await.unwrap();
    }
    for put in puts {
        expect_stdout(put.wait_for_output().await);
    }
}

#[tokio::test]
async fn commands_keep_their_transfers_while_their_pipes_are_stalled() {
    let (server, file) = (TestServer::start().await, generate_bytes(3 * MIB, 1));
    let key = server.put_file(&file).await;
    let mut get = RunningCommand::spawn(&mut server.build_command(&format!("get {key}")));
    let mut put =
        RunningCommand::spawn(server.build_command("put - --replicas 1").stdin(Stdio::piped()));
    let (mut stdout, mut stdin) =
        (get.get_child().stdout.take().unwrap(), put.get_child().stdin.take().unwrap());

    // Both calls return only once the commands have started their transfers.
    let (head, tail) = (file.slice(..2 * MIB), file.slice(2 * MIB..));
    let start = spawn_blocking(move || {
        let mut received = vec![0];
        stdout.read_exact(&mut received).and_then(|()| stdin.write_all(&head)).unwrap();
        (stdout, stdin, received)
    });
    let (mut stdout, mut stdin, mut received) = start.await.unwrap();
    advance_clock(11 * 60).await;
    let resume = spawn_blocking(move || {
        _ = stdin.write_all(&tail);
        stdout.read_to_end(&mut received).map(|_| received).unwrap()
    });
    let received = resume.await.unwrap();
    expect_stdout(get.wait_for_output().await);
    assert!(received == file);
    assert_eq!(expect_stdout(put.wait_for_output().await), key.to_string());
}

#[test]
fn denied_file_is_refused_before_its_root_is_stored() {
    let (network, directory) = (Process::start_testnet(3), tempfile::tempdir().unwrap());
    let file = generate_bytes(5000, 1);
    let key = Key::new(Kind::CONTENT, strew::cut_file(&file).last().unwrap());
    let options = format!("--deny {key} --bootnode {}", network.get_startup_field("/bootnodes/0"));
    let node = Process::start_node(directory.path(), &options);
    node.wait_for_peers(3);
    for arguments in ["put - --no-pin --replicas 2", "put - --replicas 2"] {
        assert_fails(&node.call(arguments, &file), 2, &format!("denies {key}"));
        let get = call_node(network.get_startup_field("/rpc/0"), &format!("get {key}"), b"");
        assert_fails(&get, 3, &key.to_string());
    }
    assert_eq!(expect_stdout(node.call("pins", b"")), "");
    expect_stdout(node.call("put -", &file[1..]));
}
