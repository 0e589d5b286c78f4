//! Records the commit, which every testnet result names.

use std::process::Command;

fn run_git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into())
}

fn main() {
    let commit = run_git(&["describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]);
    println!("cargo::rustc-env=STREW_COMMIT={}", commit.as_deref().unwrap_or("unknown"));
    let reflog = run_git(&["rev-parse", "--git-path", "logs/HEAD"]);
    for path in reflog.iter().map(String::as_str).chain(["..", "../../testnet"]) {
        println!("cargo::rerun-if-changed={path}");
    }
}
