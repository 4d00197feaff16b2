//! The `covey` command line. The binary and the Python package both run it.

pub mod admin;
mod bench;
pub mod cli;
mod data_args;
mod output;
pub mod overrides;
mod program;
mod simulate;

pub use program::started_by;
