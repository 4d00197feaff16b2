//! Warnings that follow from the graph itself, whichever tool wrote it.

use super::ports::Ports;
use crate::onnx::{DYNAMIC_ADVICE, EXPORT_LINE};

/// A baked batch size that the module used as a number looks like any other constant.
pub fn baked_batch(ports: &Ports) -> Option<String> {
    let rows = ports.baked.as_ref()?.rows;
    let sign = if ports.combines_rows() {
        ", and the model combines the rows of a batch"
    } else if rows == 1 {
        ""
    } else {
        return None;
    };
    Some(format!(
        "A batch size of {rows} is baked in{sign}. If the module computes with the batch size, as \
         in x.size(0), arange, eye or std, export with {EXPORT_LINE}, {DYNAMIC_ADVICE}."
    ))
}
