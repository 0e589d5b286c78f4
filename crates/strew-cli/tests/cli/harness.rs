//! Helpers that start and stop `strew` processes.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    os::unix::fs::FileExt,
    path::Path,
    process::{Child, Command, Output, Stdio},
    thread::sleep,
    time::Duration,
};

use serde_json::Value;

pub(crate) fn build_command(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_strew"));
    command.args(arguments.split_whitespace()).env_remove("STREW_TOKEN_FILE");
    command
}

pub(crate) fn parse_json_output(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

#[track_caller]
pub(crate) fn assert_fails(output: &Output, code: i32, cause: &str) {
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(code) && error.contains(cause),
        "{:?}: {error}",
        output.status
    );
}

#[track_caller]
pub(crate) fn wait_until(mut condition: impl FnMut() -> bool) {
    assert!(
        (0..600).any(|_| condition() || (sleep(Duration::from_millis(50)), false).1),
        "the condition was not met within 30 s"
    );
}

/// A node or a testnet, which is killed when dropped.
pub(crate) struct Process {
    pub(crate) child: Child,
    /// The JSON object in the first line of its standard output.
    pub(crate) startup_json: Value,
}

impl Process {
    pub(crate) fn start(command: &mut Command) -> Self {
        let mut process = Self {
            child: command.stdout(Stdio::piped()).spawn().unwrap(),
            startup_json: Value::Null,
        };
        let line = BufReader::new(process.child.stdout.take().unwrap()).lines().next();
        process.startup_json =
            serde_json::from_str(&line.expect("the process printed no startup line").unwrap())
                .unwrap();
        process
    }

    pub(crate) fn start_testnet(nodes: usize) -> Self {
        Self::start(&mut build_command(&format!("testnet up --nodes {nodes} --json")))
    }

    pub(crate) fn start_node(directory: &Path, options: &str) -> Self {
        Self::start(&mut build_loopback_node_command(directory, options))
    }

    /// Returns the string at the JSON `pointer` in `startup_json`.
    pub(crate) fn get_startup_field(&self, pointer: &str) -> &str {
        self.startup_json.pointer(pointer).and_then(Value::as_str).unwrap()
    }

    /// Runs a command against this node.
    pub(crate) fn call(&self, arguments: &str, input: &[u8]) -> Output {
        call_node(self.get_startup_field("/rpc"), arguments, input)
    }

    pub(crate) fn wait_for_peers(&self, count: u64) {
        wait_until(|| {
            parse_json_output(&self.call("status --json", b""))["peers"].as_u64() >= Some(count)
        });
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

pub(crate) fn build_loopback_node_command(directory: &Path, options: &str) -> Command {
    let listen = if options.contains("--listen") { "" } else { "--listen 127.0.0.1:0" };
    let rpc = if options.contains("--rpc ") { "" } else { "--rpc 127.0.0.1:0" };
    let mut command = build_command(&format!("node --json {listen} {rpc} {options} --data-dir"));
    command.arg(directory);
    command
}

pub(crate) fn call_node(rpc: &str, arguments: &str, input: &[u8]) -> Output {
    let mut command = build_command(&format!("{arguments} --rpc {rpc}"));
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    _ = child.stdin.take().unwrap().write_all(input);
    child.wait_with_output().unwrap()
}

/// Asserts that the command succeeded, and returns its standard output without trailing whitespace.
#[track_caller]
pub(crate) fn expect_stdout(output: Output) -> String {
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

pub(crate) fn generate_bytes(len: usize, seed: u64) -> strew::Bytes {
    strew_testnet::samples(1, len, seed).remove(0)
}

/// Inverts a bit of each occurrence of `pattern` in the tables and values below `path`, and returns their number.
pub(crate) fn damage_files(path: &Path, pattern: &[u8]) -> usize {
    let files = walkdir::WalkDir::new(path.join("keyspaces")).into_iter().flatten();
    let damage_file = |file: walkdir::DirEntry| {
        let content = fs::read(file.path()).unwrap();
        let file = fs::File::options().write(true).open(file.path()).unwrap();
        let matches =
            (0..).zip(content.windows(pattern.len())).filter(|(_, bytes)| *bytes == pattern);
        matches
            .inspect(|(offset, _)| file.write_all_at(&[pattern[0] ^ 1], *offset).unwrap())
            .count()
    };
    files.filter(|file| file.file_type().is_file()).map(damage_file).sum()
}
