//! The flags and the TOML keys of `strew node`.

use std::{
    fs,
    io::Read,
    path::Path,
    process::{Command, Output, Stdio},
    time::SystemTime,
};

use strew::{Key, Kind, Peer, wire::clock::unix};
use tempfile::tempdir;

use crate::harness::{Process, assert_fails, build_command, parse_json_output};

/// Builds a command that runs in `directory`, which is also its home directory.
fn build_node_command(directory: &Path, arguments: &[&str]) -> Command {
    let mut command = build_command("node --json");
    command.args(arguments).current_dir(directory).env("HOME", directory);
    command.env_remove("XDG_DATA_HOME");
    command
}

const LOOPBACK_TOML: &str =
    "listen = [\"127.0.0.1:0\"]\nrpc = \"127.0.0.1:0\"\naccept = [\"content\"]\n";

#[test]
fn flags_accept_pasted_lists_paths_and_addresses() {
    let (net, home) = (Process::start_testnet(2), tempdir().unwrap());
    let bootnodes = format!(
        "{},, \"{}\",",
        net.get_startup_field("/bootnodes/0"),
        net.get_startup_field("/bootnodes/1")
    );
    let keys = [b"a", b"b"].map(|value| Key::new(Kind::CONTENT, value));
    fs::write(home.path().join("denied"), "").unwrap();
    let node = Process::start(&mut build_node_command(
        home.path(),
        &[
            "--data-dir=~/data",
            "--deny-file=~/denied",
            "--listen= localhost:0,",
            "--rpc=http://127.0.0.1:0/",
            "--accept=Content,",
            "--advertise=",
            "--storage=1.5 kB",
            "--network= 0",
            &format!("--bootnode={bootnodes}"),
            &format!("--deny={} {}", keys[0], keys[1]),
        ],
    ));
    node.wait_for_peers(2);
    assert!(home.path().join("data/node.key").exists() && !home.path().join("~").exists());
    assert_eq!(parse_json_output(&node.call("status --json", b""))["capacity"], 1500);
    for key in keys {
        assert_fails(&node.call(&format!("get {key}"), b""), 2, "denies");
    }
}

#[test]
fn toml_accepts_strings_as_lists_and_sets_max_lease() {
    let (peer_directory, home) = (tempdir().unwrap(), tempdir().unwrap());
    let peer = Process::start_node(peer_directory.path(), "--accept content --max-lease 30d");
    let toml = format!(
        "data-dir = '~/data'\nlisten = '127.0.0.1:0'\nrpc = 'localhost:0'\naccept = 'CONTENT'\n\
         network = '0'\ndeny = ['']\nmax-lease = '30 days'\nbootnode = '''\n{0}\n{0}\n'''",
        peer.get_startup_field("/enr"),
    );
    fs::write(home.path().join("strew.toml"), toml).unwrap();
    let node = Process::start(&mut build_node_command(home.path(), &["--config=~/strew.toml"]));
    node.wait_for_peers(1);
    assert!(home.path().join("data/node.key").exists());

    let file =
        parse_json_output(&node.call("put - --no-pin --replicas 2 --lease 30d --json", b"value"));
    let lease_seconds = file["until"].as_u64().unwrap() - unix(SystemTime::now());
    assert_eq!(lease_seconds.div_ceil(86_400), 30);
}

#[test]
fn invalid_value_is_refused_by_name_before_any_file_is_created() {
    let (home, config_directory) = (tempdir().unwrap(), tempdir().unwrap());
    let config = config_directory.path().join("strew.toml");
    for (name, value) in [
        ("storage", "500"),
        ("storage", "''"),
        ("storage", "'1,5GB'"),
        ("max-lease", "48"),
        ("max-lease", "'0s'"),
        ("max-lease", "'1000 years'"),
        ("data-dir", "''"),
        ("data-dir", "'$HOME/x'"),
        ("data-dir", "'~other/x'"),
        ("data-dir", "' x'"),
        ("deny-file", "''"),
        ("rpc-token-file", "''"),
        ("rpc-host", "'*'"),
        ("rpc", "9011"),
        ("listen", "''"),
        ("listen", "'127.0.0.1'"),
        ("listen", "'127.0.0.1:0,127.0.0.2:0'"),
        ("advertise", "'0.0.0.0:1'"),
        ("advertise", "'[::1]:1'"),
        ("accept", "','"),
        ("accept", "'blob'"),
        ("deny", "'0x12'"),
        ("bootnode", "'enr:-AAAA'"),
        ("network", "-1"),
        ("peers-per-ip", "0"),
    ] {
        let base = LOOPBACK_TOML.lines().filter(|line| !line.starts_with(&format!("{name} ")));
        let base: String = base.map(|line| format!("{line}\n")).collect();
        let flag = format!("--{name}={}", value.trim_matches('\''));
        for (toml, flags) in [(format!("{base}{name} = {value}"), &[][..]), (base, &[&*flag])] {
            fs::write(&config, toml).unwrap();
            let mut command = build_node_command(home.path(), flags);
            assert_fails(&run_until_exit(command.arg("--config").arg(&config)), 2, name);
            assert_eq!(fs::read_dir(home.path()).unwrap().count(), 0, "{flag}");
            assert_eq!(fs::read_dir(config_directory.path()).unwrap().count(), 1, "{flag}");
        }
    }
}

/// Kills a node that starts, so that a missing refusal fails the test instead of blocking it.
fn run_until_exit(command: &mut Command) -> Output {
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    if child.stdout.as_mut().unwrap().read(&mut [0]).unwrap() > 0 {
        child.kill().unwrap();
    }
    child.wait_with_output().unwrap()
}

#[test]
fn bootnode_of_other_address_family_is_skipped() {
    let (net, home) = (Process::start_testnet(2), tempdir().unwrap());
    fs::write(home.path().join("strew.toml"), LOOPBACK_TOML).unwrap();
    let key = enr::CombinedKey::generate_secp256k1();
    let ipv6_enr = enr::Enr::builder().ip6(std::net::Ipv6Addr::LOCALHOST).udp6(1).build(&key);
    let ipv6_flag = format!("--bootnode={}", Peer::from_enr(ipv6_enr.unwrap()));
    let mut command = build_node_command(home.path(), &["--config=strew.toml", &ipv6_flag]);
    assert_fails(&run_until_exit(&mut command), 2, "no address of a family");
    assert_eq!(fs::read_dir(home.path()).unwrap().count(), 1);

    let mut command = build_node_command(home.path(), &["--config=strew.toml", &ipv6_flag]);
    Process::start(command.args(["--bootnode", net.get_startup_field("/bootnodes/0")]))
        .wait_for_peers(2);
}

#[test]
fn enr_sequence_number_increases_when_clock_is_behind() {
    let directory = tempdir().unwrap();
    // The previous run had its clock in the year 2286.
    let mut previous_number = 9_999_999_999_999;
    fs::write(directory.path().join("enr.seq"), "10000000000000\n").unwrap();
    for options in ["", "--client-only", ""] {
        let node = Process::start_node(directory.path(), &format!("--accept content {options}"));
        let number = node.get_startup_field("/enr").parse::<Peer>().unwrap().seq();
        assert!(number > previous_number, "{number}");
        previous_number = number;
    }
}
