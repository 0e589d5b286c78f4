//! The children of a module must not import each other cyclically. A child and its descendants
//! count as one node. Imports between a module and its own descendants are not restricted.

use std::{path::Path, process::Command};

use petgraph::{algo::tarjan_scc, graphmap::DiGraphMap};
use serde_json::Value;

use crate::{
    modules::{Modules, WORKSPACE_ROOT, parse_modules, read_source},
    names::Resolver,
};

/// Describes each cycle by the imports that form it.
fn find_cycles(modules: &Modules) -> Vec<String> {
    let resolver = Resolver::new(modules);
    let dependencies: Vec<_> =
        modules.keys().map(|module| (module, resolver.list_dependencies(module))).collect();
    let mut graph = DiGraphMap::<&[String], String>::new();
    for (source, targets) in &dependencies {
        for target in targets {
            // The edge connects the two ancestors that are siblings.
            if let Some(depth) = source.iter().zip(target).position(|(a, b)| a != b) {
                let label = format!("{} -> {}", source.join("::"), target.join("::"));
                graph.add_edge(&source[..=depth], &target[..=depth], label);
            }
        }
    }
    let describe_cycle = |nodes: Vec<&[String]>| {
        let edges = graph.all_edges().filter(|(a, b, _)| nodes.contains(a) && nodes.contains(b));
        edges.map(|(_, _, label)| label.as_str()).collect::<Vec<_>>().join(", ")
    };
    tarjan_scc(&graph).into_iter().filter(|nodes| nodes.len() > 1).map(describe_cycle).collect()
}

/// Lists the root file of every target in the workspace, except for tests and benchmarks.
fn list_crate_roots() -> Vec<String> {
    let output = Command::new(env!("CARGO"))
        .args(["metadata", "--no-deps", "--format-version=1"])
        .current_dir(WORKSPACE_ROOT)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let packages = metadata["packages"].as_array().unwrap();
    packages
        .iter()
        .flat_map(|package| package["targets"].as_array().unwrap())
        .filter(|target| !matches!(target["kind"][0].as_str(), Some("test" | "bench")))
        .map(|target| target["src_path"].as_str().unwrap().into())
        .collect()
}

#[test]
fn workspace_has_no_import_cycles() {
    let roots = list_crate_roots();
    assert!(!roots.is_empty(), "cargo metadata lists no targets");
    let mut report = String::new();
    for root in roots.iter().map(Path::new) {
        for cycle in find_cycles(&parse_modules(&read_source(root), root.parent().unwrap())) {
            report += &format!("\nimport cycle in {}: {cycle}", root.display());
        }
    }
    assert!(report.is_empty(), "{report}");
}

/// Finds the cycles in a crate whose module `b` imports `a`. `root` has further root items.
fn find_inline_cycles(root: &str, module_a: &str) -> Vec<String> {
    let source = format!(
        "{root} mod a {{ pub struct A; {module_a} }} mod b {{ use crate::a::A; pub struct B; }}"
    );
    find_cycles(&parse_modules(&source, Path::new("")))
}

#[test]
fn cycle_is_found_through_each_form_of_path() {
    for (root, module_a) in [
        ("", "use crate::b::B;"),
        ("", "use super::b::{self};"),
        ("", "use crate::b::*;"),
        ("", "fn run() { use crate::b::B; }"),
        ("", "type List = Vec<crate::b::B>;"),
        ("pub use self::b::B;", "use crate::B;"),
        ("pub use b::B as Renamed;", "use crate::Renamed;"),
        ("pub use b::*;", "use crate::B;"),
        ("pub use b::B;", "use super::*; type Alias = B;"),
    ] {
        let expected = ["crate::a -> crate::b, crate::b -> crate::a"];
        assert_eq!(find_inline_cycles(root, module_a), expected, "{root} {module_a}");
    }
}

#[test]
fn subtree_counts_as_one_node() {
    let cycles = find_inline_cycles("", "mod inner { use crate::b::B; }");
    assert_eq!(cycles, ["crate::a::inner -> crate::b, crate::b -> crate::a"]);
}

#[test]
fn cycle_of_three_nested_modules_is_found() {
    let children = "mod x { use super::y; } mod y { use super::z; } mod z { use super::x; }";
    let expected =
        "crate::a::x -> crate::a::y, crate::a::y -> crate::a::z, crate::a::z -> crate::a::x";
    assert_eq!(find_inline_cycles("", children), [expected]);
}

#[test]
fn acyclic_imports_are_accepted() {
    for module_a in [
        "",
        "#[cfg(test)] mod tests { use crate::b::B; }",
        "use b::b;",
        "use super::*; fn negate(b: bool) -> bool { !b }",
    ] {
        assert_eq!(find_inline_cycles("", module_a), [""; 0], "{module_a}");
    }
}
