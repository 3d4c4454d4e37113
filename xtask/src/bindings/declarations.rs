//! Rewrites bindgen's output in the compact form that `cudrive-sys` checks in.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::{Context, Result, bail};
use quote::ToTokens;
use regex::Regex;
use syn::{Fields, ForeignItem, ImplItem, Item};

#[derive(Default)]
pub struct Declarations {
    /// The name and code of each type and constant, in the header's order.
    pub types: Vec<(String, String)>,
    /// Each function's parameter list, by exported name.
    pub functions: BTreeMap<String, String>,
    /// One `layout!` line for each struct and union, as clang laid it out.
    pub layouts: String,
    /// Enumerators by type, until the type's own declaration follows.
    enumerators: BTreeMap<String, String>,
}

impl Declarations {
    pub fn parse(bindgen_output: &str) -> Result<Self> {
        let mut found = Self::default();
        for item in syn::parse_file(bindgen_output)?.items {
            found.add(&item)?;
        }
        Ok(found)
    }

    pub fn declares(&self, name: &str) -> bool {
        self.types.iter().any(|(declared, _)| declared == name)
    }

    fn add(&mut self, item: &Item) -> Result<()> {
        let code = text(item);
        let (name, code) = match item {
            Item::Const(constant) if constant.ident == "_" => return self.add_layout(&code),
            Item::ForeignMod(block) => {
                return block.items.iter().try_for_each(|item| self.add_function(item));
            }
            Item::Impl(block) => return self.add_enumerators(block),
            Item::Struct(newtype) if matches!(newtype.fields, Fields::Unnamed(_)) => {
                let name = newtype.ident.to_string();
                let values = self.enumerators.remove(&name).context("an enum with no values")?;
                // Windows makes every enum signed; Linux's choice serves all platforms.
                let repr = if text(&newtype.fields).contains("c_uint") { "u32" } else { "i32" };
                let code = format!("c_enum! {{\n    {name}({repr}) {{\n{values}    }}\n}}");
                (name, code)
            }
            Item::Struct(_) if code.contains("_unused") => (item_name(item)?, code),
            Item::Struct(_) | Item::Union(_) => {
                let name = item_name(item)?;
                let code = format!("{code}\nzeroed_default!({name});");
                (name, code)
            }
            // The original may be in another topic's file.
            Item::Use(_) => (item_name(item)?, code.replace("self ::", "super ::")),
            _ => (item_name(item)?, code),
        };
        self.types.push((name, code));
        Ok(())
    }

    fn add_function(&mut self, item: &ForeignItem) -> Result<()> {
        let ForeignItem::Fn(function) = item else { bail!("not a function: {}", text(item)) };
        let params: Vec<String> = function.sig.inputs.iter().map(text).collect();
        let params = params.join(", ").replace(" : ", ": ").replace("* ", "*");
        self.functions.insert(function.sig.ident.to_string(), params);
        Ok(())
    }

    fn add_enumerators(&mut self, block: &syn::ItemImpl) -> Result<()> {
        let values = self.enumerators.entry(text(&block.self_ty)).or_default();
        for item in &block.items {
            let ImplItem::Const(constant) = item else { bail!("not a constant: {}", text(item)) };
            let syn::Expr::Call(value) = &constant.expr else { bail!("odd value: {}", text(item)) };
            // Only the define that exposes the old ABIs adds this one.
            if constant.ident != "CU_LAUNCH_ATTRIBUTE_MAX" {
                let value = text(&value.args).replace(' ', "");
                writeln!(values, "        {} = {value},", constant.ident)?;
            }
        }
        Ok(())
    }

    fn add_layout(&mut self, assertions: &str) -> Result<()> {
        let fact = Regex::new(
            r#""(Size of|Alignment of|Offset of field:) (?:\w+::)?(\w+)".*?- (\d+)usize"#,
        )?;
        let mut facts = fact.captures_iter(assertions);
        let (size, align) = facts.next().zip(facts.next()).context("a layout with no size")?;
        let fields: Vec<String> =
            facts.map(|field| format!("{} @ {}", &field[2], &field[3])).collect();
        let (name, fields) = (&size[2], fields.join(", "));
        Ok(writeln!(
            self.layouts,
            "layout!({name}, size {}, align {}, [{fields}]);",
            &size[3], &align[3]
        )?)
    }
}

fn item_name(item: &Item) -> Result<String> {
    Ok(match item {
        Item::Const(item) => item.ident.to_string(),
        Item::Struct(item) => item.ident.to_string(),
        Item::Type(item) => item.ident.to_string(),
        Item::Union(item) => item.ident.to_string(),
        Item::Use(item) => text(&item.tree).rsplit(' ').next().unwrap_or_default().to_owned(),
        _ => bail!("unexpected item: {}", text(item)),
    })
}

fn text(tokens: &impl ToTokens) -> String {
    let text = tokens.to_token_stream().to_string();
    text.replace(":: core :: ffi :: ", "").replace(":: core :: option :: ", "")
}
