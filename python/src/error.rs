//! Raises Rust's errors in Python, with their codes.

use std::fmt::Display;

use pyo3::PyErr;

pyo3::import_exception!(covey._errors, CoveyError);

pub fn raise(code: &str, error: impl Display) -> PyErr {
    CoveyError::new_err((format!("{error:#}"), code.to_owned()))
}
