//! Signals and `--timeout`: each terminates every command.

use std::{
    fs,
    io::Write,
    net::TcpListener,
    path::Path,
    process::{Child, Command, Stdio},
};

use tempfile::tempdir;

use crate::{
    fixtures::{RunningCommand, wrap_in_shell},
    harness::{
        Process, assert_fails, build_command, build_loopback_node_command, call_node,
        expect_stdout, wait_until,
    },
};

fn send_signal(child: &Child, name: &str) {
    let script = format!("kill -{name} {}", child.id());
    assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success());
}

fn create_fifo(path: &Path) {
    assert!(Command::new("mkfifo").arg(path).status().unwrap().success());
}

#[tokio::test]
async fn timeout_applies_when_the_node_does_not_respond() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, key, blob) = (listener.local_addr().unwrap(), "ab".repeat(32), "ab".repeat(48));
    let commands = [
        "put -".into(),
        format!("get {key}"),
        format!("pin {key}"),
        "blob put -".into(),
        format!("blob sample {blob}"),
        format!("blob get {blob}"),
        format!("blob pin {blob}"),
        format!("unpin {key}"),
        "pins".into(),
        "peers".into(),
        "status".into(),
    ]
    .map(|arguments: String| {
        let mut command = build_command(&format!("{arguments} --timeout 100ms --rpc {address}"));
        RunningCommand::spawn(command.stdin(Stdio::piped()))
    });
    for command in commands {
        assert_fails(&command.wait_for_output().await, 1, "timed out after 100ms");
    }
}

#[test]
fn node_shuts_down_cleanly_on_sighup_unless_it_runs_under_nohup() {
    let directory = tempdir().unwrap();
    let start = |script| {
        Process::start(&mut wrap_in_shell(
            script,
            &build_loopback_node_command(directory.path(), ""),
        ))
    };
    let mut node = start("exec nohup \"$@\"");
    send_signal(&node.child, "HUP");
    for _ in 0..5 {
        expect_stdout(node.call("status", b""));
    }
    assert!(node.child.try_wait().unwrap().is_none());
    drop(node);

    // The test itself may run under `nohup`.
    let mut node = start("exec env --default-signal=HUP \"$@\"");
    send_signal(&node.child, "HUP");
    wait_until(|| node.child.try_wait().unwrap().is_some());
    assert!(node.child.wait().unwrap().success());
}

#[tokio::test]
async fn node_exits_on_sigint_while_it_opens_the_database() {
    let directory = tempdir().unwrap();
    let [deny_file, database] = ["denied", "store"].map(|name| directory.path().join(name));
    // Opening a FIFO blocks, as the migration of a large database does.
    fs::create_dir(&database).unwrap();
    create_fifo(&database.join("format"));
    create_fifo(&deny_file);
    let options = format!("--deny-file {}", deny_file.display());
    let mut node =
        RunningCommand::spawn(&mut build_loopback_node_command(directory.path(), &options));
    // This returns once the node reads its settings, after it has installed its signal handlers.
    fs::write(&deny_file, "").unwrap();
    send_signal(node.get_child(), "INT");
    assert_fails(&node.wait_for_output().await, 130, "interrupted");
}

#[tokio::test]
async fn signals_interrupt_a_blocked_command() {
    let (network, directory) = (Process::start_testnet(4), tempdir().unwrap());
    let (url, fifo) = (network.get_startup_field("/rpc/0"), directory.path().join("fifo"));
    let key = expect_stdout(call_node(url, "put -", b"file"));
    create_fifo(&fifo);
    let mut get =
        RunningCommand::spawn(build_command(&format!("get {key} --rpc {url} -o")).arg(&fifo));
    wait_for_sigint_handler(get.get_child());
    send_signal(get.get_child(), "INT");
    assert_fails(&get.wait_for_output().await, 130, "interrupted");

    let put = build_command(&format!("put - --rpc {url}"));
    let mut put = wrap_in_shell("exec env --default-signal=HUP \"$@\"", &put);
    let mut put = RunningCommand::spawn(put.stdin(Stdio::piped()));
    // More than the pipe's capacity, so this returns after the transfer has started.
    put.get_child().stdin.as_mut().unwrap().write_all(&vec![0; 1 << 20]).unwrap();
    send_signal(put.get_child(), "HUP");
    assert_fails(&put.wait_for_output().await, 130, "interrupted");
}

fn wait_for_sigint_handler(child: &Child) {
    wait_until(|| {
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
        let mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
        u64::from_str_radix(mask.trim(), 16).unwrap() & 0b10 != 0
    });
}
