//! The input file of `put`, and the output file of `get -o`.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink},
    path::Path,
    process::{Command, Output},
    sync::Arc,
};

use tempfile::{TempDir, tempdir};
use tokio::{
    io::{AsyncReadExt, copy},
    net::{TcpListener, TcpStream},
};

use crate::{
    fixtures::{RunningCommand, TestServer, wrap_in_shell},
    harness::{Process, assert_fails, build_command, call_node, expect_stdout, generate_bytes},
};

/// A network that stores the file `new`, and a working directory.
struct OutputFixture {
    network: Process,
    key: String,
    directory: TempDir,
}

impl OutputFixture {
    fn start() -> Self {
        let network = Process::start_testnet(4);
        let key = expect_stdout(call_node(network.get_startup_field("/rpc/0"), "put -", b"new"));
        Self { network, key, directory: tempdir().unwrap() }
    }

    /// Runs a shell script in which `"$@"` is `strew get KEY`.
    fn run_script(&self, script: &str) -> Output {
        let get = build_command(&format!(
            "get {} --rpc {}",
            self.key,
            self.network.get_startup_field("/rpc/0")
        ));
        wrap_in_shell(script, &get).current_dir(&self.directory).output().unwrap()
    }

    fn read_file(&self, name: &str) -> String {
        fs::read_to_string(self.directory.path().join(name)).unwrap()
    }
}

#[test]
fn output_to_a_descriptor_path_keeps_the_redirection() {
    let fixture = OutputFixture::start();
    for (script, expected) in [
        (r#"printf old > log; "$@" -o /dev/stdout >> log"#, "oldnew"),
        (r#"printf old > log; "$@" -o /dev/stderr 2>> log"#, "oldnew"),
        (r#"printf old > log; "$@" -o /dev/fd/3 3>> log"#, "oldnew"),
        (r#"ln -s /dev/stdout link; printf old > log; "$@" -o link >> log"#, "oldnew"),
        (r#"{ printf a; "$@" -o /dev/stdout; printf b; } > log"#, "anewb"),
        (r#"mkfifo fifo; "$@" -o fifo & cat fifo > log; wait"#, "new"),
    ] {
        expect_stdout(fixture.run_script(script));
        assert_eq!(fixture.read_file("log"), expected, "{script}");
    }
    assert_fails(&fixture.run_script(r#""$@" -o /dev/stdout --json"#), 2, "--json");
}

#[test]
fn output_follows_symbolic_links_and_keeps_hard_links() {
    let fixture = OutputFixture::start();
    let directory = fixture.directory.path();
    for old in ["", "o", "longer than the new content"] {
        fs::write(directory.join("first"), old).unwrap();
        expect_stdout(fixture.run_script(r#"ln -f first second; "$@" -o second"#));
        assert_eq!([fixture.read_file("first"), fixture.read_file("second")], ["new", "new"]);
    }
    symlink("absent", directory.join("dangling")).unwrap();
    expect_stdout(fixture.run_script(r#""$@" -o dangling"#));
    assert!(directory.join("dangling").is_symlink());
    assert_eq!(fixture.read_file("absent"), "new");

    symlink("loop", directory.join("loop")).unwrap();
    for name in ["loop", "no-directory/", "no-directory/.", "."] {
        assert_fails(&fixture.run_script(&format!(r#""$@" -o {name}"#)), 2, "cannot write");
    }
    assert_eq!(fs::read_dir(directory).unwrap().count(), 5);
}

#[test]
fn output_keeps_the_mode_owner_and_attributes_of_an_existing_file() {
    let fixture = OutputFixture::start();
    let path = fixture.directory.path().join("out");
    let read_access =
        || fs::metadata(&path).map(|m| (m.mode() & 0o7777, m.uid(), m.gid())).unwrap();
    expect_stdout(fixture.run_script(r#"umask 027; "$@" -o out"#));
    assert_eq!(read_access().0, 0o640);

    fs::write(&path, "old").unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o666)).unwrap();
    // Only root can change the owner. For other users the test covers the mode.
    _ = std::os::unix::fs::chown(&path, Some(1234), Some(1234));
    let expected = read_access();
    expect_stdout(fixture.run_script(r#"umask 077; "$@" -o out"#));
    assert_eq!((read_access(), fixture.read_file("out")), (expected, "new".into()));

    // Not every file system supports extended attributes.
    _ = xattr::set(&path, "user.label", b"kept");
    let read_label = || xattr::get(&path, "user.label").ok().flatten();
    let expected = read_label();
    expect_stdout(fixture.run_script(r#"printf old > out; "$@" -o out"#));
    assert_eq!((read_label(), fixture.read_file("out")), (expected, "new".into()));
}

#[test]
fn output_needs_the_same_permissions_as_redirection() {
    let fixture = OutputFixture::start();
    let directory = fixture.directory.path();
    // Root ignores file permissions until it drops its capabilities.
    let is_root = fs::metadata(directory).unwrap().uid() == 0;
    let prefix = if is_root { "setpriv --bounding-set=-dac_override" } else { "" };
    let script = format!(r#"printf old > out; chmod 444 out; {prefix} "$@" -o out"#);
    assert_fails(&fixture.run_script(&script), 2, "Permission denied");
    assert_eq!(fixture.read_file("out"), "old");

    let script = format!(r#"chmod 644 out; chmod 555 .; {prefix} "$@" -o out; chmod 755 ."#);
    expect_stdout(fixture.run_script(&script));
    assert_eq!(fixture.read_file("out"), "new");
}

/// Starts a proxy that calls `on_upload` when a connection has forwarded 100 kB to `server`.
async fn start_proxy(server: &TestServer, on_upload: impl Fn() + Send + Sync + 'static) -> String {
    const THRESHOLD: u64 = 100_000;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, upstream) = (listener.local_addr().unwrap().to_string(), server.address.clone());
    let on_upload = Arc::new(on_upload);
    tokio::spawn(async move {
        for _ in 0..8 {
            let (mut requests, mut client) = listener.accept().await.unwrap().0.into_split();
            let (mut responses, mut node) =
                TcpStream::connect(&upstream).await.unwrap().into_split();
            let on_upload = on_upload.clone();
            tokio::spawn(async move { copy(&mut responses, &mut client).await });
            tokio::spawn(async move {
                if copy(&mut (&mut requests).take(THRESHOLD), &mut node).await? == THRESHOLD {
                    on_upload();
                }
                copy(&mut requests, &mut node).await
            });
        }
    });
    address
}

#[tokio::test]
async fn put_fails_if_its_file_changes_while_it_is_read() {
    const SIZE: u64 = 3 << 20;
    let (server, directory) = (TestServer::start().await, tempdir().unwrap());
    let path = directory.path().join("input");
    let changes: [fn(&File); 3] = [
        |file| file.set_len(SIZE / 2).unwrap(),
        |file| file.set_len(SIZE + 1).unwrap(),
        |file| file.write_all_at(b"overwritten", 0).unwrap(),
    ];
    let inputs: [fn(&mut Command, &Path); 2] = [
        |put, path| _ = put.arg(path),
        |put, path| _ = put.arg("-").stdin(File::open(path).unwrap()),
    ];
    for change in changes {
        for set_input in inputs {
            fs::write(&path, generate_bytes(SIZE as usize, 1)).unwrap();
            let file = File::options().write(true).open(&path).unwrap();
            let proxy = start_proxy(&server, move || change(&file)).await;
            let mut put = build_command(&format!("put --replicas 1 --rpc {proxy}"));
            set_input(&mut put, &path);
            let output = RunningCommand::spawn(&mut put).wait_for_output().await;
            assert_fails(&output, 2, "changed while it was being read");
            assert!(output.stdout.is_empty() && server.network.node(0).pins().await.is_empty());
        }
    }
}
