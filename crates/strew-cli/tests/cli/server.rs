//! The HTTP side of the RPC server: notifications, connection limits and rejections.

use std::fs;

use serde_json::{Value, json};
use strew_node::rpc::StrewClient;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{Duration, timeout},
};

use crate::{
    fixtures::{TestServer, advance_clock, run_command, wrap_in_shell},
    harness::{Process, assert_fails, build_command, build_loopback_node_command, expect_stdout},
};

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(20);

fn format_request(body: &Value, connection: &str) -> String {
    let body = body.to_string();
    format!(
        "POST / HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n\
         Connection: {connection}\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
}

async fn read_until_closed(stream: &mut TcpStream) -> String {
    let mut response = String::new();
    let read = timeout(RESPONSE_TIMEOUT, stream.read_to_string(&mut response)).await;
    read.expect("the server keeps the connection open").unwrap();
    response
}

async fn open_connection(address: &str, data: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.write_all(data.as_bytes()).await.unwrap();
    stream
}

/// Opens keep-alive connections that have each sent one request.
async fn open_idle_connections(address: &str, count: usize) -> Vec<TcpStream> {
    let request = json!({ "jsonrpc": "2.0", "id": 1, "method": "strew_pins" });
    let mut streams = Vec::new();
    for _ in 0..count {
        streams.push(open_connection(address, &format_request(&request, "keep-alive")).await);
    }
    streams
}

#[tokio::test]
async fn request_without_an_id_is_executed() {
    let server = TestServer::start().await;
    let build_put = |value: &str| json!({ "jsonrpc": "2.0", "method": "strew_put", "params": [[value], { "pin": true }] });
    let list_pins = json!({ "jsonrpc": "2.0", "id": 7, "method": "strew_pins" });
    for (body, status, pin_count) in [
        (build_put("0x01"), "204", 1),
        (json!([build_put("0x02"), build_put("0x03")]), "204", 3),
        (json!([build_put("0x04"), list_pins]), "200", 4),
    ] {
        let mut stream = open_connection(&server.address, &format_request(&body, "close")).await;
        let response = read_until_closed(&mut stream).await;
        assert_eq!(server.connect().pins().await.unwrap().len(), pin_count);
        assert!(response.starts_with(&format!("HTTP/1.1 {status}")), "{response}");
        assert_eq!(response.matches("\"jsonrpc\"").count(), usize::from(status == "200"));
    }
}

#[tokio::test]
async fn connection_257_is_rejected_with_its_reason() {
    let server = TestServer::start().await;
    let mut streams = open_idle_connections(&server.address, 256).await;
    let output = run_command(&mut server.build_command("status")).await;
    assert_fails(&output, 4, "429 Too Many Requests: the node has 256 open RPC connections");
    let mut last = streams.pop().unwrap();
    last.shutdown().await.unwrap();
    read_until_closed(&mut last).await;
    expect_stdout(run_command(&mut server.build_command("status")).await);
}

#[tokio::test]
async fn idle_and_stalled_connections_are_closed() {
    let server = TestServer::start().await;
    let mut streams = open_idle_connections(&server.address, 1).await;
    let request = format_request(&json!([1, 2, 3]), "keep-alive");
    for sent_count in [0, 20, request.len() - 1] {
        streams.push(open_connection(&server.address, &request[..sent_count]).await);
    }
    advance_clock(40).await;
    for stream in &mut streams {
        read_until_closed(stream).await;
    }
}

#[tokio::test]
async fn server_responds_at_the_descriptor_limit() {
    let directory = tempfile::tempdir().unwrap();
    let node = build_loopback_node_command(directory.path(), "");
    let node = Process::start(&mut wrap_in_shell("ulimit -n 64; exec \"$@\"", &node));
    let address = node.get_startup_field("/rpc").trim_start_matches("http://");
    let _streams = open_idle_connections(address, 80).await;
    expect_stdout(run_command(&mut build_command(&format!("status --rpc {address}"))).await);
}

#[test]
fn commands_print_the_reason_for_a_rejection() {
    let directory = tempfile::tempdir().unwrap();
    let token_file = directory.path().join("token");
    fs::write(&token_file, "0123456789abcdef").unwrap();
    let options = format!("--rpc-token-file {}", token_file.display());
    let node = Process::start_node(&directory.path().join("data"), &options);
    let reason = "401 Unauthorized: the token is missing or wrong";
    assert_fails(&node.call("status", b""), 4, reason);
    // The rejection of a large request body.
    assert_fails(&node.call("blob put -", &vec![0; strew_das::BLOB_BYTES]), 4, reason);
}
