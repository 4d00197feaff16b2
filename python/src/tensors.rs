//! Checks the export of a model with no graph, as a server will read it.

use covey_engine::{Graph, Loss};
use pyo3::prelude::*;

use crate::error::raise;

/// Gives the warnings.
#[pyfunction]
pub fn check_tensors(py: Python<'_>, file: &[u8], loss: Option<&str>) -> PyResult<Vec<String>> {
    let check = || {
        loss.map(str::parse::<Loss>).transpose()?;
        Ok(Graph::from_safetensors(file)?.warnings().to_vec())
    };
    py.detach(check).map_err(|error: covey_model::Error| raise(error.code(), error))
}
