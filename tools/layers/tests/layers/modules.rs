//! Parses a module and its descendants, without the `#[cfg(test)]` modules.

use std::{collections::BTreeMap, fs, mem, path::Path};

use syn::{Attribute, Ident, Item};

pub(crate) const WORKSPACE_ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// The segments of a path. The path of a module starts with `crate`.
pub(crate) type Segments = Vec<String>;

/// The items of each module. The items of a child module are only in the entry of that child.
pub(crate) type Modules = BTreeMap<Segments, Vec<Item>>;

pub(crate) fn read_source(file: &Path) -> String {
    fs::read_to_string(file).unwrap_or_else(|error| panic!("{}: {error}", file.display()))
}

/// Reads `directory.rs` if it exists, and otherwise `directory/mod.rs`.
pub(crate) fn read_module_source(directory: &Path) -> String {
    let file = directory.with_extension("rs");
    read_source(&if file.exists() { file } else { directory.join("mod.rs") })
}

/// Parses `source` as the root module. `directory` contains the files of its child modules.
pub(crate) fn parse_modules(source: &str, directory: &Path) -> Modules {
    let mut modules = Modules::new();
    add_module(&mut modules, vec!["crate".into()], parse_items(source, directory), directory);
    modules
}

fn parse_items(source: &str, directory: &Path) -> Vec<Item> {
    syn::parse_file(source)
        .unwrap_or_else(|error| panic!("module {}: {error}", directory.display()))
        .items
}

fn add_module(modules: &mut Modules, path: Segments, mut items: Vec<Item>, directory: &Path) {
    items.retain(|item| !matches!(item, Item::Mod(child) if child.attrs.iter().any(is_cfg_test)));
    for item in &mut items {
        let Item::Mod(child) = item else { continue };
        let directory = directory.join(child.ident.to_string());
        let child_items = match &mut child.content {
            Some((_, inline_items)) => mem::take(inline_items),
            None => parse_items(&read_module_source(&directory), &directory),
        };
        let child_path = [path.clone(), vec![child.ident.to_string()]].concat();
        add_module(modules, child_path, child_items, &directory);
    }
    modules.insert(path, items);
}

fn is_cfg_test(attribute: &Attribute) -> bool {
    attribute.path().is_ident("cfg")
        && attribute.parse_args().is_ok_and(|name: Ident| name == "test")
}
