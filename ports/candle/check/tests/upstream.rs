//! The integration tests of candle-core and candle-nn as one program. `cargo xtask candle` lists their files.
#![allow(warnings)]

extern crate candle_core as candle;

// One file names these from its crate's root.
use candle::quantized::{self, k_quants};

include!(env!("CANDLE_TEST_MODULES"));
