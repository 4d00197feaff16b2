//! The `covey` command, inside an interpreter.

use std::ffi::OsString;

use pyo3::prelude::*;

/// `interpreter` and `launch` start another such process.
#[pyfunction]
pub fn main(py: Python, interpreter: OsString, launch: Vec<OsString>, args: Vec<OsString>) -> u8 {
    covey_aggregator::started_by(interpreter, launch);
    py.detach(|| covey_aggregator::cli::main(args))
}
