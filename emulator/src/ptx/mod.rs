//! A PTX interpreter: [`parse`] makes a [`Module`], and a [`Grid`] runs one of its kernels.

mod isa;
mod module;
mod parse;
mod run;

pub(crate) use self::module::{Function, Initial, Module, Space, Variable};
pub(crate) use self::parse::parse;
pub(crate) use self::run::{
    GlobalMemory, Grid, Launch, Placement, Progress, Share, Touch, Trap, function_address,
};
