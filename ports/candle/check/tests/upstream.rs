//! The integration tests of candle-core and candle-nn as one program. `cargo xtask candle` lists their files.
#![allow(warnings)]

extern crate candle_core as candle;

include!(env!("CANDLE_TEST_MODULES"));
