//! Raises Rust's errors in Python, with their codes.

use std::fmt::Display;

use covey_client::CALLBACK;
use pyo3::prelude::*;

pyo3::import_exception!(covey._errors, CoveyError);

/// Options that the client's messages name as a page has them.
const SPELLINGS: [(&str, &str); 3] = [
    ("policy.maxDelta", "`max_delta`"),
    ("policy.maxEpsilon", "`max_epsilon`"),
    (r#"connect(url, { helper: "KEY" }), or --helper KEY"#, r#"covey.connect(url, helper="KEY")"#),
];

pub fn raise(code: &str, error: impl Display) -> PyErr {
    CoveyError::new_err((format!("{error:#}"), code.to_owned()))
}

pub fn raise_client(error: covey_client::Error) -> PyErr {
    let respell = |message: String, (other, own)| message.replace(other, own);
    raise(error.code(), SPELLINGS.into_iter().fold(error.to_string(), respell))
}

/// The code and the message of what the user's function raised.
pub fn describe(py: Python, error: &PyErr) -> (String, String) {
    let own = error.is_instance_of::<CoveyError>(py).then(|| error.value(py));
    let code = own.and_then(|own| own.getattr("code").ok()?.extract().ok());
    let message = own.map_or_else(|| error.to_string(), ToString::to_string);
    (code.unwrap_or_else(|| CALLBACK.into()), message)
}
