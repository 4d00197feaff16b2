//! The client of a running server's admin API, for the commands and for Python. It prints nothing.

mod client;
mod error;
mod models;
mod tables;
mod tasks;

pub use client::Admin;
pub use error::{Error, Result};
pub use models::{Choice, Download, Saved, read_weights, safetensors_file};
pub use tables::Import;
pub use tasks::{Change, task_name};
