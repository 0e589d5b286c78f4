//! `strew::protocol` must be synchronous and deterministic: it uses no runtime, lock, clock or
//! global random number generator.

use std::{fs, path::Path};

use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;

use crate::{
    modules::{Modules, WORKSPACE_ROOT, parse_modules, read_module_source},
    names::Scope,
};

/// Keywords, identifiers and pairs of consecutive path segments.
const FORBIDDEN_NAMES: [&str; 12] = [
    "async",
    "await",
    "tokio",
    "parking_lot",
    "Mutex",
    "RwLock",
    "Instant::now",
    "SystemTime::now",
    "clock::now",
    "elapsed",
    "rand::random",
    "rand::rng",
];

/// Lists the identifiers and punctuation in `tokens`, including those in macro calls. Literals,
/// and therefore doc comments, are omitted.
fn flatten_tokens(tokens: TokenStream) -> Vec<String> {
    let flatten_token = |token| match token {
        TokenTree::Group(group) => flatten_tokens(group.stream()),
        TokenTree::Literal(_) => Vec::new(),
        token => vec![token.to_string()],
    };
    tokens.into_iter().flat_map(flatten_token).collect()
}

fn find_forbidden_names(modules: &Modules) -> Vec<String> {
    let mut violations = Vec::new();
    for (module, items) in modules {
        let tokens = flatten_tokens(items.iter().map(ToTokens::to_token_stream).collect());
        // In `use rand::{Rng, rng}`, the segments of `rand::rng` are not adjacent tokens.
        let imports = Scope::from_items(items).imports;
        for name in FORBIDDEN_NAMES {
            let is_used = match name.split_once("::") {
                None => tokens.iter().any(|token| token == name),
                Some((first, second)) => {
                    tokens.windows(4).any(|window| window == [first, ":", ":", second])
                        || imports
                            .iter()
                            .any(|import| import.path.ends_with(&[first.into(), second.into()]))
                }
            };
            if is_used {
                let module_name = [&["protocol".into()], &module[1..]].concat().join("::");
                violations.push(format!("{module_name} uses `{name}`"));
            }
        }
    }
    violations
}

/// Checks the module in `directory` and its descendants. Panics if `directory` does not exist.
fn check_directory(directory: &Path) {
    assert!(directory.is_dir(), "{} is not a directory", directory.display());
    let violations =
        find_forbidden_names(&parse_modules(&read_module_source(directory), directory));
    assert!(violations.is_empty(), "{}", violations.join("\n"));
}

#[test]
fn protocol_is_synchronous_and_deterministic() {
    check_directory(&Path::new(WORKSPACE_ROOT).join("crates/strew/src/protocol"));
}

#[test]
#[should_panic(expected = "is not a directory")]
fn missing_directory_fails() {
    check_directory(&tempfile::tempdir().unwrap().path().join("protocol"));
}

#[test]
#[should_panic(expected = "protocol::query uses `async`")]
fn forbidden_name_in_child_file_fails() {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("mod.rs"), "mod query; #[cfg(test)] mod tests;").unwrap();
    fs::write(directory.path().join("query.rs"), "async fn run() {}").unwrap();
    check_directory(directory.path());
}

#[test]
fn each_forbidden_name_is_found() {
    for (name, source) in [
        ("async", "async fn run() {}"),
        ("await", "fn run() { future.await }"),
        ("tokio", "use tokio::time::Instant;"),
        ("parking_lot", "use parking_lot::Once;"),
        ("Mutex", "struct State(std::sync::Mutex<u8>);"),
        ("RwLock", "use std::sync::RwLock;"),
        ("Instant::now", "fn run() { debug!(time = ?Instant::now()); }"),
        ("SystemTime::now", "fn run() { time.unwrap_or_else(SystemTime::now); }"),
        ("clock::now", "use strew_wire::clock::{now, unix};"),
        ("elapsed", "fn run() { start.elapsed(); }"),
        ("rand::random", "fn run() { rand::random::<u8>(); }"),
        ("rand::rng", "use rand::{Rng, rng as create_rng};"),
    ] {
        let violations = find_forbidden_names(&parse_modules(source, Path::new("")));
        assert_eq!(violations, [format!("protocol uses `{name}`")]);
    }
}

#[test]
fn comments_strings_and_test_modules_are_accepted() {
    let source = r#"
        use rand::rngs::StdRng;
        /// Needs no tokio.
        fn run(now: Instant, rng: &mut StdRng) -> &str { "async" } // Mutex
        #[cfg(test)]
        mod tests { async fn run() {} }
    "#;
    assert_eq!(find_forbidden_names(&parse_modules(source, Path::new(""))), [""; 0]);
}
