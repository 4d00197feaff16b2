//! The first pass over any file: it mends formulas and masks, and drops the nodes that nothing needs.

use super::{arguments, masks, modes, precision, ties};
use crate::error::Result;
use crate::lower;
use crate::onnx::formulas::correct_formulas;
use crate::onnx::tidy::tidy;
use crate::onnx::{proto, roles};

pub fn repair(model: &mut proto::Model) -> Result<()> {
    prepare(model)?;
    correct_formulas(&mut model.graph);
    ties::mark_ties(&mut model.graph);
    tidy(&mut model.graph);
    masks::restore_masks(&mut model.graph)?;
    lower::check_operators(&model.graph)
}

/// Reads what is gone once the graph has been tidied and its operators checked.
fn prepare(model: &mut proto::Model) -> Result<()> {
    if roles::are_written(&model.graph) {
        model.graph.value_info.clear();
        return Ok(());
    }
    modes::note(&mut model.graph, model.producer_name == "pytorch");
    precision::check(&model.graph)?;
    arguments::check_embeddings(&model.graph)
}
