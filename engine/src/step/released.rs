//! Tells which models version 0.1.0 of the SDK computes wrongly, as far as a graph shows it.

use super::logits::unmoved;
use super::loss::Objective;
use crate::error::Result;
use crate::ir::{Func, Id, Op, RowFunc, Tape};
use crate::lower::Forward;
use crate::{FitOptions, Form, Graph, Labels, Loss};

impl Graph {
    /// What version 0.1.0 does wrongly with this model and loss, as the rest of a sentence on it.
    pub fn released_fault(&self, options: &FitOptions) -> Result<Option<&'static str>> {
        let objective = Objective::new(self, options)?;
        let Forward { tape, outputs, notes, .. } = self.forward(2, None)?;
        let passes_for_logits = match (objective.form, objective.labels) {
            (Form::Logits, _) => true,
            // Only the bins of an AUC depend on the form.
            (_, Labels::Classes(count)) if options.loss == Loss::Hinge && count > 2 => true,
            // A second softmax changes nothing.
            (Form::LogProbabilities, Labels::Classes(count)) => {
                is_log_softmax(&tape, outputs[objective.output].0, count)
            }
            _ => false,
        };
        let form = (!passes_for_logits).then_some("takes the model's probabilities for logits");
        let axis = (objective.stride > 1).then_some("takes the classes from the wrong axis");
        Ok(form.or(axis).or(notes.released_fault))
    }
}

/// Whether these logarithms of probabilities are those of one softmax, with all of its classes.
fn is_log_softmax(tape: &Tape, y: Id, classes: usize) -> bool {
    let source = |x: Id| &tape.nodes[unmoved(tape, x).0.0];
    let last = source(y);
    let node = if matches!(last.op, Op::Map(Func::Log)) { source(last.args[0]) } else { last };
    matches!(node.op, Op::Map(Func::Sub) | Op::Rows(RowFunc::Softmax))
        && node.shape.iter().skip(1).any(|&len| len == classes)
}
