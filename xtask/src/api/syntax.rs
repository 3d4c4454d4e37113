//! Writes types and signatures in one spelling, whichever way the source has them.
//!
//! Function parameters lose their names, generic parameters are numbered, `Self` is spelled out in
//! an `impl`, and all bounds go into one sorted `where` clause.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use rustdoc_types::{
    Abi, AssocItemConstraintKind, FunctionHeader, FunctionSignature, GenericArg, GenericArgs,
    GenericBound, GenericParamDef, GenericParamDefKind as Kind, Generics, Id, Path,
    PreciseCapturingArg, Term, TraitBoundModifier, Type, WherePredicate,
};

use super::names::{Names, PRIVATE};

/// The generic parameters and bounds that apply at one place in the source.
#[derive(Clone)]
pub struct Scope<'a> {
    names: &'a Names<'a>,
    /// Collects the private items that the written text mentions.
    private: &'a RefCell<BTreeSet<Id>>,
    generics: Vec<&'a Generics>,
    params: Vec<&'a GenericParamDef>,
    pub self_type: Option<&'a Type>,
}

impl<'a> Scope<'a> {
    pub fn new(names: &'a Names<'a>, private: &'a RefCell<BTreeSet<Id>>) -> Self {
        Self { names, private, generics: Vec::new(), params: Vec::new(), self_type: None }
    }

    pub fn with(&self, generics: &'a Generics) -> Self {
        let mut inner = self.with_params(&generics.params);
        inner.generics.push(generics);
        inner
    }

    fn with_params(&self, params: &'a [GenericParamDef]) -> Self {
        let mut inner = self.clone();
        inner.params.extend(params.iter().filter(|param| is_written(param)));
        inner
    }

    /// `<'0, T0 = u8, const T1: usize>`, for parameters that are in this scope.
    pub fn declare(&self, params: &'a [GenericParamDef]) -> String {
        angled(params.iter().filter(|param| is_written(param)).map(|param| {
            let name = self.param(&param.name);
            match &param.kind {
                Kind::Lifetime { .. } => name,
                Kind::Type { default, .. } => name + &equals(default.as_ref().map(|t| self.ty(t))),
                Kind::Const { type_, default } => {
                    format!("const {name}: {}{}", self.ty(type_), equals(default.clone()))
                }
            }
        }))
    }

    pub fn where_clause(&self) -> String {
        let mut all = BTreeMap::<String, BTreeSet<String>>::new();
        let mut add = |subject, bounds: Vec<String>| all.entry(subject).or_default().extend(bounds);
        let lifetimes = |names: &[String]| names.iter().map(|name| self.param(name)).collect();
        for param in &self.params {
            match &param.kind {
                Kind::Lifetime { outlives } => add(self.param(&param.name), lifetimes(outlives)),
                Kind::Type { bounds, .. } => add(self.param(&param.name), self.bounds(bounds)),
                Kind::Const { .. } => {}
            }
        }
        for predicate in self.generics.iter().flat_map(|generics| &generics.where_predicates) {
            match predicate {
                WherePredicate::BoundPredicate { type_, bounds, generic_params } => {
                    let inner = self.with_params(generic_params);
                    add(inner.ty(type_), inner.bounds(bounds));
                }
                WherePredicate::LifetimePredicate { lifetime, outlives } => {
                    add(self.param(lifetime), lifetimes(outlives));
                }
                WherePredicate::EqPredicate { lhs, rhs } => add(self.ty(lhs), vec![self.term(rhs)]),
            }
        }
        let bounded = all.into_iter().filter(|(_, bounds)| !bounds.is_empty());
        prefixed(
            " where ",
            list(bounded.map(|(subject, bounds)| format!("{subject}: {}", sum(bounds)))),
        )
    }

    pub fn bounds(&self, bounds: &'a [GenericBound]) -> Vec<String> {
        let bounds = bounds.iter().map(|bound| match bound {
            GenericBound::TraitBound { trait_, generic_params, modifier } => {
                let maybe = if *modifier == TraitBoundModifier::Maybe { "?" } else { "" };
                format!("{maybe}{}", self.with_params(generic_params).path(trait_))
            }
            GenericBound::Outlives(lifetime) => self.param(lifetime),
            GenericBound::Use(captured) => {
                let names = captured.iter().map(
                    |(PreciseCapturingArg::Lifetime(name) | PreciseCapturingArg::Param(name))| {
                        self.param(name)
                    },
                );
                format!("use<{}>", list(names))
            }
        });
        bounds.collect()
    }

    /// `unsafe fn<T0>(&Stream, T0) -> bool`.
    pub fn function(
        &self,
        header: &FunctionHeader,
        params: &'a [GenericParamDef],
        signature: &'a FunctionSignature,
    ) -> String {
        let words = [
            (header.is_const, "const "),
            (header.is_async, "async "),
            (header.is_unsafe, "unsafe "),
        ];
        let words: String = words.iter().filter(|(has, _)| *has).map(|(_, word)| *word).collect();
        let abi = match &header.abi {
            Abi::Rust => String::new(),
            Abi::C { unwind: false } => "extern \"C\" ".to_owned(),
            Abi::System { unwind: false } => "extern \"system\" ".to_owned(),
            other => format!("extern {other:?} "),
        };
        let inputs = signature.inputs.iter().map(|(name, ty)| match ty {
            _ if name != "self" => self.ty(ty),
            Type::Generic(_) => "self".to_owned(),
            Type::BorrowedRef { type_, .. } if matches!(**type_, Type::Generic(_)) => {
                Self { self_type: None, ..self.clone() }.ty(ty).replace("Self", "self")
            }
            _ => format!("self: {}", self.ty(ty)),
        });
        let inputs = list(inputs.chain(signature.is_c_variadic.then(|| "...".to_owned())));
        format!(
            "{words}{abi}fn{}({inputs}){}",
            self.declare(params),
            self.returns(&signature.output)
        )
    }

    pub fn ty(&self, ty: &'a Type) -> String {
        match ty {
            Type::ResolvedPath(path) => self.path(path),
            Type::DynTrait(object) => {
                let traits = object.traits.iter();
                let traits = traits.map(|t| self.with_params(&t.generic_params).path(&t.trait_));
                format!("dyn {}", sum(traits.chain(object.lifetime.iter().map(|l| self.param(l)))))
            }
            Type::Generic(name) => match self.self_type {
                Some(ty) if name == "Self" => self.ty(ty),
                _ => self.param(name),
            },
            Type::Primitive(name) => name.clone(),
            Type::FunctionPointer(f) => {
                self.with_params(&f.generic_params).function(&f.header, &f.generic_params, &f.sig)
            }
            Type::Tuple(types) if types.len() == 1 => format!("({},)", self.ty(&types[0])),
            Type::Tuple(types) => format!("({})", list(types.iter().map(|ty| self.ty(ty)))),
            Type::Slice(element) => format!("[{}]", self.ty(element)),
            Type::Array { type_, len } => format!("[{}; {}]", self.ty(type_), self.param(len)),
            Type::Pat { type_, .. } => self.ty(type_),
            Type::ImplTrait(bounds) => format!("impl {}", sum(self.bounds(bounds))),
            Type::Infer => "_".to_owned(),
            Type::RawPointer { is_mutable, type_ } => {
                format!("*{} {}", if *is_mutable { "mut" } else { "const" }, self.ty(type_))
            }
            Type::BorrowedRef { lifetime, is_mutable, type_ } => {
                let lifetime = lifetime.as_ref().map_or(String::new(), |l| self.param(l) + " ");
                format!("&{lifetime}{}{}", if *is_mutable { "mut " } else { "" }, self.ty(type_))
            }
            Type::QualifiedPath { name, args, self_type, trait_ } => {
                let of = trait_.as_ref().map_or(String::new(), |of| self.names.name(of.id));
                format!(
                    "<{}{}>::{name}{}",
                    self.ty(self_type),
                    prefixed(" as ", of),
                    self.args(args)
                )
            }
        }
    }

    pub fn path(&self, path: &'a Path) -> String {
        let name = self.names.name(path.id);
        if name == PRIVATE {
            self.private.borrow_mut().insert(path.id);
        }
        name + &self.args(&path.args)
    }

    fn args(&self, args: &'a Option<Box<GenericArgs>>) -> String {
        match args.as_deref() {
            None => String::new(),
            Some(GenericArgs::ReturnTypeNotation) => "(..)".to_owned(),
            Some(GenericArgs::Parenthesized { inputs, output }) => {
                format!("({}){}", list(inputs.iter().map(|ty| self.ty(ty))), self.returns(output))
            }
            Some(GenericArgs::AngleBracketed { args, constraints }) => {
                let args = args.iter().map(|arg| match arg {
                    GenericArg::Lifetime(name) => self.param(name),
                    GenericArg::Type(ty) => self.ty(ty),
                    GenericArg::Const(constant) => self.param(&constant.expr),
                    GenericArg::Infer => "_".to_owned(),
                });
                angled(args.chain(constraints.iter().map(|constraint| {
                    let name = constraint.name.clone() + &self.args(&constraint.args);
                    match &constraint.binding {
                        AssocItemConstraintKind::Equality(term) => {
                            format!("{name} = {}", self.term(term))
                        }
                        AssocItemConstraintKind::Constraint(bounds) => {
                            format!("{name}: {}", sum(self.bounds(bounds)))
                        }
                    }
                })))
            }
        }
    }

    fn term(&self, term: &'a Term) -> String {
        match term {
            Term::Type(ty) => self.ty(ty),
            Term::Constant(constant) => self.param(&constant.expr),
        }
    }

    fn returns(&self, output: &'a Option<Type>) -> String {
        output.as_ref().map_or(String::new(), |ty| format!(" -> {}", self.ty(ty)))
    }

    /// The numbered name of a generic parameter. Other text, such as `'static`, stays as it is.
    fn param(&self, name: &str) -> String {
        let is_lifetime = name.starts_with('\'');
        let mut alike = self.params.iter().filter(|p| p.name.starts_with('\'') == is_lifetime);
        match alike.position(|param| param.name == name) {
            Some(index) => format!("{}{index}", if is_lifetime { '\'' } else { 'T' }),
            None => name.to_owned(),
        }
    }
}

/// An `impl Trait` argument also appears among the parameters.
fn is_written(param: &GenericParamDef) -> bool {
    !matches!(param.kind, Kind::Type { is_synthetic: true, .. })
}

pub fn list(parts: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(parts).join(", ")
}

/// `A + B`, sorted.
pub fn sum(bounds: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(BTreeSet::from_iter(bounds)).join(" + ")
}

/// `text` after `prefix`, or nothing if `text` is empty.
pub fn prefixed(prefix: &str, text: String) -> String {
    if text.is_empty() { text } else { format!("{prefix}{text}") }
}

pub fn equals(value: Option<String>) -> String {
    prefixed(" = ", value.unwrap_or_default())
}

fn angled(parts: impl Iterator<Item = String>) -> String {
    let text = list(parts);
    if text.is_empty() { text } else { format!("<{text}>") }
}
