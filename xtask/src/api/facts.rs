//! Turns rustdoc's description of a crate into the facts that programs may rely on.
//!
//! Where an addition would break a program, one fact names the whole set: the variants of an
//! exhaustive enum, the fields of a struct that users can build, and a trait's required items.

use std::cell::RefCell;
use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use rustdoc_types::{
    Attribute, Enum, GenericBound, Id, Impl, Item, ItemEnum, ReprKind, StructKind, Trait, Type,
    VariantKind,
};

use super::listing::{Fact, IS, SAME_AS};
use super::names::{Names, PRIVATE, is_hidden, is_public};
use super::syntax::{Scope, equals, list, prefixed, sum};
use super::values::Values;

/// Traits that users cannot name on stable Rust, or that belong to a dependency's macros.
const UNLISTED_TRAITS: [&str; 4] =
    ["Freeze", "TrivialClone", "UnsafeUnpin", "bitflags::PublicFlags"];
/// Its variants are in the order of their names, so their numbers change with the header.
const RENUMBERED_ENUM: &str = "Function";

pub fn of(names: &Names<'_>, values: &Values) -> Result<BTreeSet<Fact>> {
    let private = RefCell::default();
    let top = Scope::new(names, &private);
    let mut lister = Lister { names, values, top, private: &private, facts: BTreeSet::new() };
    for (&id, paths) in &names.paths {
        let name = &paths[0];
        paths[1..].iter().for_each(|path| lister.add(path, format!("{SAME_AS}{name}")));
        match names.local(id) {
            Some(item) => lister.item(name, item, &lister.top.clone())?,
            None => lister.add(name, format!("use {}", names.name(id))),
        }
    }
    for item in names.krate.index.values().filter(|item| item.crate_id == 0 && !is_hidden(item)) {
        if let ItemEnum::Impl(block) = &item.inner {
            lister.implementation(block)?;
        }
    }
    Ok(lister.facts)
}

struct Lister<'a> {
    names: &'a Names<'a>,
    values: &'a Values,
    top: Scope<'a>,
    private: &'a RefCell<BTreeSet<Id>>,
    facts: BTreeSet<Fact>,
}

impl<'a> Lister<'a> {
    fn get(&self, id: &Id) -> &'a Item {
        &self.names.krate.index[id]
    }

    fn add(&mut self, item: &str, claim: String) {
        self.facts.insert(Fact { item: item.to_owned(), claim });
        self.add_private_bounds(item, &[]);
    }

    /// A private trait in a bound decides which types `item` accepts, so its implementations are API.
    fn add_private_bounds(&mut self, item: &str, outer: &[Id]) {
        let item = format!("{item}::{PRIVATE}");
        for id in self.private.take().into_iter().filter(|id| !outer.contains(id)) {
            let Some(ItemEnum::Trait(bound)) = self.names.local(id).map(|item| &item.inner) else {
                continue;
            };
            for block in &bound.implementations {
                let ItemEnum::Impl(block) = &self.get(block).inner else { continue };
                if !self.top.ty(&block.for_).contains(PRIVATE) && block.blanket_impl.is_none() {
                    self.facts.insert(Fact { item: item.clone(), claim: self.header(block) });
                    self.add_private_bounds(&item, &[outer, &[id]].concat());
                }
                self.private.take();
            }
        }
    }

    fn item(&mut self, name: &str, item: &'a Item, outer: &Scope<'a>) -> Result<()> {
        let generics = match &item.inner {
            ItemEnum::Struct(inner) => Some(&inner.generics),
            ItemEnum::Union(inner) => Some(&inner.generics),
            ItemEnum::Enum(inner) => Some(&inner.generics),
            ItemEnum::Trait(inner) => Some(&inner.generics),
            ItemEnum::Function(inner) => Some(&inner.generics),
            ItemEnum::TypeAlias(inner) => Some(&inner.generics),
            ItemEnum::AssocType { generics, .. } => Some(generics),
            _ => None,
        };
        let scope = &generics.map_or_else(|| outer.clone(), |generics| outer.with(generics));
        let params = generics.map_or(String::new(), |generics| scope.declare(&generics.params));
        let claim = match &item.inner {
            ItemEnum::Module(_) => "mod".to_owned(),
            ItemEnum::Struct(inner) => {
                let fields = match &inner.kind {
                    StructKind::Unit => self.fields(name, item, &[], scope),
                    StructKind::Tuple(ids) => self.fields(name, item, ids.iter().flatten(), scope),
                    StructKind::Plain { fields, .. } => self.fields(name, item, fields, scope),
                };
                format!("struct{params}{fields}")
            }
            ItemEnum::Union(inner) => {
                format!("union{params}{}", self.fields(name, item, &inner.fields, scope))
            }
            ItemEnum::Enum(inner) => {
                format!("enum{params}{}", self.variants(name, item, inner, scope))
            }
            ItemEnum::Trait(inner) => {
                self.trait_items(name, inner, scope)?;
                let supertraits = scope.bounds(&inner.bounds).into_iter();
                let public = supertraits.filter(|bound| !bound.starts_with(PRIVATE));
                self.private.take();
                format!("trait{params}{}", prefixed(": ", sum(public)))
            }
            ItemEnum::Function(f) => scope.function(&f.header, &f.generics.params, &f.sig),
            ItemEnum::TypeAlias(alias) => format!("type{params} = {}", scope.ty(&alias.type_)),
            ItemEnum::AssocType { bounds, type_, .. } => {
                let value = equals(type_.as_ref().map(|ty| scope.ty(ty)));
                format!("type{params}{}{value}", prefixed(": ", sum(scope.bounds(bounds))))
            }
            ItemEnum::Constant { type_, const_ } => {
                let known = const_.value.as_ref().or(const_.is_literal.then_some(&const_.expr));
                format!("const {}{}", scope.ty(type_), self.value(name, item, known)?)
            }
            ItemEnum::AssocConst { type_, value } => {
                let known = value.as_ref().filter(|text| text.starts_with(char::is_numeric));
                format!("const {}{}", scope.ty(type_), self.value(name, item, known)?)
            }
            ItemEnum::Static(inner) => {
                format!(
                    "static {}{}",
                    if inner.is_mutable { "mut " } else { "" },
                    scope.ty(&inner.type_)
                )
            }
            ItemEnum::Macro(source) => {
                macro_patterns(source).for_each(|rule| self.add(name, format!("accepts {rule}")));
                "macro".to_owned()
            }
            other => bail!(
                "{name} is a {:?}, which xtask/src/api/facts.rs cannot list yet",
                other.item_kind()
            ),
        };
        self.add(name, claim + &scope.where_clause());
        layout(item).for_each(|layout| self.add(name, format!("repr({layout})")));
        Ok(())
    }

    fn value(&self, name: &str, item: &Item, known: Option<&String>) -> Result<String> {
        let own_name = item.name.as_deref().unwrap_or_default();
        let value = self.values.get(own_name).or(known);
        let is_from_header = !self.values.is_empty() && own_name.starts_with("CU");
        ensure!(value.is_some() || !is_from_header, "xtask/src/api/values.rs missed {name}");
        Ok(equals(value.cloned()))
    }

    /// Returns all the fields if users can build the value, and otherwise lists each public one.
    fn fields(
        &mut self,
        name: &str,
        owner: &Item,
        ids: impl IntoIterator<Item = &'a Id>,
        scope: &Scope<'a>,
    ) -> String {
        let fields: Vec<&Item> = ids.into_iter().map(|id| self.get(id)).collect();
        let in_enum = matches!(owner.inner, ItemEnum::Variant(_));
        let is_visible = |field: &Item| is_public(field) || in_enum && !is_hidden(field);
        let typed = fields.iter().filter(|field| is_visible(field)).filter_map(|field| {
            let ItemEnum::StructField(ty) = &field.inner else { return None };
            Some((field.name.as_ref()?, scope.ty(ty)))
        });
        if is_exhaustive(owner) && fields.iter().all(|field| is_visible(field)) {
            let is_unit = match &owner.inner {
                ItemEnum::Struct(inner) => inner.kind == StructKind::Unit,
                ItemEnum::Variant(inner) => inner.kind == VariantKind::Plain,
                _ => false,
            };
            let all = list(typed.map(|(field, ty)| format!("{field}: {ty}")));
            return if is_unit { ";".to_owned() } else { format!(" {{ {all} }}") };
        }
        typed.for_each(|(field, ty)| self.add(&format!("{name}::{field}"), format!("field {ty}")));
        String::new()
    }

    /// Lists each variant, and returns all their names if users can match them exhaustively.
    fn variants(&mut self, name: &str, item: &Item, inner: &'a Enum, scope: &Scope<'a>) -> String {
        let variants = inner.variants.iter().map(|id| self.get(id));
        let variants = Vec::from_iter(variants.filter_map(|item| match &item.inner {
            ItemEnum::Variant(variant) => Some((item, item.name.as_ref()?, variant)),
            _ => None,
        }));
        let can_be_cast = variants.iter().all(|(.., variant)| variant.kind == VariantKind::Plain);
        let mut next = 0i128;
        for &(item, variant_name, variant) in &variants {
            let path = format!("{name}::{variant_name}");
            let fields = match &variant.kind {
                VariantKind::Plain => self.fields(&path, item, &[], scope),
                VariantKind::Tuple(ids) => self.fields(&path, item, ids.iter().flatten(), scope),
                VariantKind::Struct { fields, .. } => self.fields(&path, item, fields, scope),
            };
            let written = variant.discriminant.as_ref().and_then(|d| d.value.parse().ok());
            let number: i128 = written.unwrap_or(next);
            next = number + 1;
            let is_fixed = can_be_cast && name != RENUMBERED_ENUM;
            let rest = if is_fixed { format!(" = {number}") } else { fields };
            self.add(&path, format!("variant{rest}"));
        }
        let all = BTreeSet::from_iter(variants.iter().map(|(_, name, _)| (*name).clone()));
        if is_exhaustive(item) { format!(" {{ {} }}", list(all)) } else { String::new() }
    }

    fn trait_items(&mut self, name: &str, inner: &'a Trait, scope: &Scope<'a>) -> Result<()> {
        let mut required = BTreeSet::new();
        for item in inner.items.iter().map(|id| &self.names.krate.index[id]) {
            let item_name = item.name.clone().unwrap_or_default();
            if !is_hidden(item) {
                self.item(&format!("{name}::{item_name}"), item, scope)?;
            }
            if matches!(&item.inner, ItemEnum::Function(f) if !f.has_body)
                || matches!(
                    item.inner,
                    ItemEnum::AssocConst { value: None, .. }
                        | ItemEnum::AssocType { type_: None, .. }
                )
            {
                required.insert(item_name);
            }
        }
        if !self.is_sealed(inner) {
            let unsafely = if inner.is_unsafe { " unsafely" } else { "" };
            self.add(name, format!("users implement it{unsafely} with {{{}}}", list(required)));
        }
        if inner.is_dyn_compatible {
            self.add(name, "can be dyn".to_owned());
        }
        Ok(())
    }

    fn is_sealed(&self, inner: &Trait) -> bool {
        inner.bounds.iter().any(|bound| {
            let GenericBound::TraitBound { trait_, .. } = bound else { return false };
            match self.names.local(trait_.id).map(|item| &item.inner) {
                Some(ItemEnum::Trait(parent)) => {
                    self.names.name(trait_.id) == PRIVATE || self.is_sealed(parent)
                }
                _ => false,
            }
        })
    }

    fn implementation(&mut self, block: &'a Impl) -> Result<()> {
        let scope = &self.scope_of(block);
        let (ty, trait_name) =
            (scope.ty(&block.for_), block.trait_.as_ref().map(|t| scope.path(t)));
        let is_listed = self.private.take().is_empty()
            && !block.is_negative
            && block.blanket_impl.is_none()
            && !trait_name.as_deref().is_some_and(|name| UNLISTED_TRAITS.contains(&name));
        if !is_listed {
            return Ok(());
        }
        let local = |id: &Id| self.names.local(*id).is_some();
        let trait_id = block.trait_.as_ref().map(|path| path.id);
        let owner = named_type(&block.for_).filter(local).or(trait_id.filter(local));
        let owner = owner.map_or(ty.clone(), |id| self.names.name(id));
        let items = block.items.iter().map(|id| &self.names.krate.index[id]);
        let Some(trait_name) = trait_name else {
            for item in items.filter(|item| is_public(item)) {
                self.item(
                    &format!("{ty}::{}", item.name.as_deref().unwrap_or_default()),
                    item,
                    scope,
                )?;
            }
            return Ok(());
        };
        // The trait fixes the signatures of the methods, so only associated types can differ.
        let types = list(BTreeSet::from_iter(items.filter_map(|item| match &item.inner {
            ItemEnum::AssocType { type_: Some(ty), generics, .. } => {
                Some(format!("{} = {}", item.name.as_ref()?, scope.with(generics).ty(ty)))
            }
            _ => None,
        })));
        if ty == owner
            && block.generics.params.is_empty()
            && types.is_empty()
            && !trait_name.contains('+')
        {
            self.add(&owner, format!("{IS}{trait_name}"));
        } else {
            self.add(&owner, self.header(block) + &prefixed(" with ", types));
        }
        Ok(())
    }

    fn scope_of(&self, block: &'a Impl) -> Scope<'a> {
        let mut scope = self.top.with(&block.generics);
        scope.self_type = Some(&block.for_);
        scope
    }

    fn header(&self, block: &'a Impl) -> String {
        let scope = self.scope_of(block);
        let name = block.trait_.as_ref().map_or(String::new(), |path| scope.path(path));
        format!("impl {name} for {}{}", scope.ty(&block.for_), scope.where_clause())
    }
}

fn named_type(ty: &Type) -> Option<Id> {
    match ty {
        Type::ResolvedPath(path) => Some(path.id),
        Type::BorrowedRef { type_, .. } => named_type(type_),
        _ => None,
    }
}

fn is_exhaustive(item: &Item) -> bool {
    !item.attrs.contains(&Attribute::NonExhaustive)
}

fn layout(item: &Item) -> impl Iterator<Item = String> {
    item.attrs.iter().filter_map(|attribute| {
        let Attribute::Repr(repr) = attribute else { return None };
        let parts = [
            (repr.kind != ReprKind::Rust).then(|| format!("{:?}", repr.kind)),
            repr.int.clone(),
            repr.align.map(|bytes| format!("align({bytes})")),
            repr.packed.map(|bytes| format!("packed({bytes})")),
        ];
        Some(list(parts.into_iter().flatten()))
    })
}

/// The pattern of each rule, with the names of its variables left out: `($_:ident)`.
fn macro_patterns(source: &str) -> impl Iterator<Item = String> {
    let rules = source.split_once('{').map_or("", |(_, rules)| rules);
    rules.split("=> { ... };").map(str::trim).filter(|rule| *rule != "}").map(|rule| {
        let rule = Vec::from_iter(rule.split_whitespace()).join(" ");
        let parts = rule.split('$').map(|part| match part.split_once(':') {
            Some((name, rest)) if name.chars().all(|c| c == '_' || c.is_alphanumeric()) => {
                format!("_:{rest}")
            }
            _ => part.to_owned(),
        });
        Vec::from_iter(parts).join("$")
    })
}
