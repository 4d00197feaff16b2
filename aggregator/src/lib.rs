//! The `covey` command line. The binary is the interface; this library exists for its tests.

mod bench;
pub mod cli;
mod data_args;
mod output;
mod simulate;
