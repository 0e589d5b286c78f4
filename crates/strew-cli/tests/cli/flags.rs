//! The flags of the client commands accept values as users type them, or reject them by name.

use std::fs;

use crate::harness::{Process, assert_fails, build_command, expect_stdout};

#[test]
fn paths_and_pasted_values_are_normalized() {
    let (network, home) = (Process::start_testnet(4), tempfile::tempdir().unwrap());
    let url = format!("--rpc= \"{}\" ", network.get_startup_field("/rpc/0"));
    let run = |arguments: &[&str]| {
        let mut command = build_command("");
        command.args(arguments).args([&url, "--token-file=~/token"]).env("HOME", home.path());
        expect_stdout(command.current_dir(&home).output().unwrap())
    };
    fs::write(home.path().join("input"), "content").unwrap();
    fs::write(home.path().join("token"), "0123456789abcdef").unwrap();
    let key = run(&["put", "~/input", "--replicas= 2 ", "--lease='1h'", "--timeout= \"90s\""]);
    run(&["get", &key, "--output=~/output", "--max-size= 1 kb "]);
    assert_eq!(fs::read(home.path().join("output")).unwrap(), b"content");
    run(&["unpin", &format!("{key},,{key},")]);
}

#[test]
fn ambiguous_and_empty_values_are_rejected_by_name() {
    let (network, directory) = (Process::start_testnet(2), tempfile::tempdir().unwrap());
    let get = format!("get {} -o out", "ab".repeat(32));
    let pin = format!("pin {}", "ab".repeat(32));
    for (arguments, flag, values) in [
        (&*get, "--max-size", &["500", "1.5", "", "-1kb", "1 parsec"][..]),
        (&pin, "--max-size", &["500"]),
        (&get, "--timeout", &["90", "0s", ""]),
        (&pin, "--lease", &["24", "0s", "200years", ""]),
        (&pin, "--replicas", &["0", ""]),
        ("status", "--rpc", &["", " "]),
        ("status", "--token-file", &[""]),
        ("unpin", "", &[","]),
    ] {
        for value in values {
            let mut command = build_command(arguments);
            command.arg(if flag.is_empty() {
                value.to_string()
            } else {
                format!("{flag}={value}")
            });
            command.env("STREW_RPC", network.get_startup_field("/rpc/0")).current_dir(&directory);
            let name = if flag.is_empty() { "KEYS" } else { flag };
            assert_fails(&command.output().unwrap(), 2, name);
        }
    }
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
}
