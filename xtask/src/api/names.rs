//! Names each item by a path that users can write, so that moving a file changes no listing.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, bail};
use rustdoc_types::{Attribute, Crate, Id, Item, ItemEnum, Visibility};

/// Stands for an item that users cannot name.
pub const PRIVATE: &str = "{private}";

/// Modules of the standard library whose items every reader knows without a path.
const WELL_KNOWN: &str = "boxed clone cmp convert default hash marker ops option panic string vec";

/// A root module that exists only under `cfg(doc)`, so no program can name it.
const DOC_ONLY_MODULE: &str = "manual";

pub struct Names<'a> {
    pub krate: &'a Crate,
    /// Every public path of each item, from the crate's root. The first is the item's name.
    pub paths: HashMap<Id, Vec<String>>,
}

impl<'a> Names<'a> {
    /// An item's name is its shortest path, unless it was released under another.
    pub fn new(krate: &'a Crate, released: &BTreeSet<&str>) -> Result<Self> {
        let mut names = Self { krate, paths: HashMap::new() };
        names.add_contents(krate.root, "", &[])?;
        for paths in names.paths.values_mut() {
            paths.sort_by_cached_key(|path| {
                (!released.contains(&**path), path.matches("::").count(), path.clone())
            });
            paths.dedup();
        }
        Ok(names)
    }

    /// The item, if this crate defines it.
    pub fn local(&self, id: Id) -> Option<&'a Item> {
        self.krate.index.get(&id).filter(|item| item.crate_id == 0)
    }

    pub fn name(&self, id: Id) -> String {
        match self.krate.paths.get(&id) {
            Some(summary) if summary.crate_id != 0 => foreign_name(&summary.path),
            _ => self.paths.get(&id).map_or(PRIVATE, |paths| &paths[0]).to_owned(),
        }
    }

    fn add_contents(&mut self, module: Id, prefix: &str, parents: &[Id]) -> Result<()> {
        let Some(ItemEnum::Module(contents)) = self.local(module).map(|item| &item.inner) else {
            bail!("`{prefix}*` is not from a module of this crate: re-export the items by name");
        };
        if parents.contains(&module) {
            return Ok(());
        }
        let parents = [parents, &[module]].concat();
        let krate = self.krate;
        for item in contents.items.iter().map(|id| &krate.index[id]).filter(|item| is_public(item))
        {
            let (id, name) = match (&item.inner, &item.name) {
                (ItemEnum::Use(import), _) => match import.id {
                    Some(id) if import.is_glob => {
                        self.add_contents(id, prefix, &parents)?;
                        continue;
                    }
                    Some(id) => (id, &import.name),
                    None => bail!("rustdoc cannot resolve `pub use {}`", import.source),
                },
                (_, Some(name)) => (item.id, name),
                (_, None) => continue,
            };
            let is_doc_only = prefix.is_empty()
                && name == DOC_ONLY_MODULE
                && matches!(item.inner, ItemEnum::Module(_));
            if is_doc_only || self.local(id).is_some_and(is_hidden) {
                continue;
            }
            self.paths.entry(id).or_default().push(format!("{prefix}{name}"));
            if self.local(id).is_some_and(|item| matches!(item.inner, ItemEnum::Module(_))) {
                self.add_contents(id, &format!("{prefix}{name}::"), &parents)?;
            }
        }
        Ok(())
    }
}

pub fn is_public(item: &Item) -> bool {
    item.visibility == Visibility::Public && !is_hidden(item)
}

pub fn is_hidden(item: &Item) -> bool {
    let hides = |text: &str| text.starts_with("#[doc(") && text.contains("(hidden");
    item.attrs.iter().any(|attribute| matches!(attribute, Attribute::Other(text) if hides(text)))
}

/// Rustdoc gives the module that defines another crate's item, which is often private.
fn foreign_name(path: &[String]) -> String {
    match path {
        [krate, module, .., name] if ["alloc", "core", "std"].contains(&&**krate) => {
            let is_well_known = WELL_KNOWN.split(' ').any(|known| known == module);
            if is_well_known { name.clone() } else { format!("std::{module}::{name}") }
        }
        [krate, .., name] => format!("{krate}::{name}"),
        _ => path.concat(),
    }
}
