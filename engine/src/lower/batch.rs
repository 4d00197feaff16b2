//! Runs a model at other batch sizes than the one that its exporter baked into `Reshape`s.
//!
//! The graph is lowered once at the baked size, where its constants are right, and each
//! `Reshape` is recorded. At another size, the axis of its input that changed is the batch's,
//! and the axis of its output that starts at the same place in memory changes with it.

use std::collections::HashMap;

use crate::error::{Result, invalid};

#[derive(Clone)]
pub struct Reshape {
    pub input: Vec<usize>,
    /// As the file gives it, with any 0 and -1.
    pub target: Vec<i64>,
    pub output: Vec<usize>,
}

/// By the node's position in the graph.
pub type Reshapes = HashMap<usize, Reshape>;

pub struct Baked {
    pub rows: usize,
    pub reshapes: Reshapes,
}

impl Baked {
    /// The output shape for a batch of `rows`, or `None` if the target can be taken as it is:
    /// the input has no batch axis, or the graph computed the target from it.
    pub fn adapt(
        &self,
        node: usize,
        input: &[usize],
        target: &[i64],
        rows: usize,
    ) -> Result<Option<Vec<usize>>> {
        let Some(baked) = self.reshapes.get(&node).filter(|baked| baked.target == target) else {
            return Ok(None);
        };
        let Some(from) = input.iter().zip(&baked.input).position(|(now, then)| now != then) else {
            return Ok(None);
        };
        let before: usize = input[..from].iter().product();
        let mut output = baked.output.clone();
        let to = (0..output.len()).find(|&axis| {
            output[..axis].iter().product::<usize>() == before
                && output[axis].is_multiple_of(self.rows)
        });
        let to = to.ok_or_else(|| invalid!("the batch axis is merged into an earlier one"))?;
        output[to] = (output[to] / self.rows).saturating_mul(rows);
        Ok(Some(output))
    }
}
