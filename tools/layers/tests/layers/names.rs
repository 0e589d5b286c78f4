//! Resolves the paths in a crate to the modules that define their targets.

use std::collections::{BTreeMap, BTreeSet};

use syn::{
    Item, UseTree,
    visit::{self, Visit},
};

use crate::modules::{Modules, Segments};

/// One leaf of a `use` item.
pub(crate) struct Import {
    /// The name that it binds, or `None` for a glob.
    name: Option<String>,
    pub(crate) path: Segments,
}

/// The names that one module defines and uses.
#[derive(Default)]
pub(crate) struct Scope {
    definitions: BTreeSet<String>,
    pub(crate) imports: Vec<Import>,
    /// The paths in types, expressions and patterns.
    paths: Vec<Segments>,
}

impl Scope {
    pub(crate) fn from_items(items: &[Item]) -> Self {
        let definitions = items.iter().filter_map(get_defined_name).collect();
        let mut scope = Self { definitions, ..Self::default() };
        items.iter().for_each(|item| scope.visit_item(item));
        scope
    }

    fn add_imports(&mut self, prefix: &[String], tree: &UseTree) {
        let extend_prefix = |ident: &syn::Ident| match ident == "self" && !prefix.is_empty() {
            true => prefix.to_vec(),
            false => [prefix, &[ident.to_string()]].concat(),
        };
        let (name, path) = match tree {
            UseTree::Path(path) => {
                return self.add_imports(&extend_prefix(&path.ident), &path.tree);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_imports(prefix, tree));
            }
            UseTree::Name(leaf) => (extend_prefix(&leaf.ident).pop(), extend_prefix(&leaf.ident)),
            UseTree::Rename(leaf) => (Some(leaf.rename.to_string()), extend_prefix(&leaf.ident)),
            UseTree::Glob(_) => (None, prefix.to_vec()),
        };
        self.imports.push(Import { name, path });
    }
}

impl Visit<'_> for Scope {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_imports(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.paths.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }
}

fn get_defined_name(item: &Item) -> Option<String> {
    let ident = match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Macro(item) => item.ident.as_ref()?,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        Item::Union(item) => &item.ident,
        _ => return None,
    };
    Some(ident.to_string())
}

enum Target {
    Module(Segments),
    /// An item that this module defines.
    Item(Segments),
}

/// The lookups in progress, as module and name. Imports can refer to each other.
type LookupStack<'a> = &'a [(&'a [String], &'a str)];

pub(crate) struct Resolver(BTreeMap<Segments, Scope>);

impl Resolver {
    pub(crate) fn new(modules: &Modules) -> Self {
        Self(modules.iter().map(|(path, items)| (path.clone(), Scope::from_items(items))).collect())
    }

    /// Lists the modules of this crate that `module` imports, or whose items it names.
    pub(crate) fn list_dependencies(&self, module: &[String]) -> BTreeSet<Segments> {
        let scope = &self.0[module];
        let resolve = |path| self.resolve_path(module, path, &[]);
        let imported = scope.imports.iter().filter_map(|import| resolve(&import.path));
        // Outside `use`, a path that matches a module is a local variable or a visibility.
        let named = scope.paths.iter().filter_map(|path| resolve(path));
        imported
            .chain(named.filter(|target| matches!(target, Target::Item(_))))
            .map(|(Target::Module(module) | Target::Item(module))| module)
            .collect()
    }

    /// Returns `None` if `path` does not lead to a module or an item of this crate.
    fn resolve_path(
        &self,
        module: &[String],
        path: &[String],
        stack: LookupStack,
    ) -> Option<Target> {
        let mut module = module.to_vec();
        for segment in path {
            match segment.as_str() {
                "crate" => module.truncate(1),
                "super" => _ = module.pop(),
                "self" => {}
                name => match self.resolve_name(&module, name, stack)? {
                    Target::Module(next) => module = next,
                    item => return Some(item),
                },
            }
        }
        Some(Target::Module(module))
    }

    fn resolve_name(&self, module: &[String], name: &str, stack: LookupStack) -> Option<Target> {
        let scope = self.0.get(module).filter(|_| !stack.contains(&(module, name)))?;
        let child = [module, &[name.into()]].concat();
        if self.0.contains_key(&child) {
            return Some(Target::Module(child));
        }
        if scope.definitions.contains(name) {
            return Some(Target::Item(module.to_vec()));
        }
        let stack = [stack, &[(module, name)]].concat();
        if let Some(import) = scope.imports.iter().find(|item| item.name.as_deref() == Some(name)) {
            return self.resolve_path(module, &import.path, &stack);
        }
        scope.imports.iter().filter(|import| import.name.is_none()).find_map(|glob| {
            match self.resolve_path(module, &glob.path, &stack)? {
                Target::Module(source) => self.resolve_name(&source, name, &stack),
                Target::Item(_) => None,
            }
        })
    }
}
