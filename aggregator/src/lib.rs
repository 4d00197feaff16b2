//! The `covey` command line. The binary and the Python package both run it.

pub mod admin;
#[cfg(target_os = "linux")]
mod allocator;
mod bench;
pub mod cli;
mod consent;
mod data_args;
mod output;
pub mod overrides;
mod program;
mod simulate;

pub use consent::python_line;
pub use program::started_by;
