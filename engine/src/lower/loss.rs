//! Losses that a model computes in its own graph. Unlike Covey's own, they take classes on axis 1.

use super::reduce::log_probabilities;
use super::{Node, Outputs, Table, Value};
use crate::error::{Result, ensure, invalid};
use crate::ir::{Func, Id, around};

pub const OPERATORS: Table = &[
    ("NegativeLogLikelihoodLoss", |node| {
        let logs = scores(node)?;
        Ok(likelihood(node, logs)?.into())
    }),
    ("SoftmaxCrossEntropyLoss", cross_entropy),
];

/// ONNX allows only indexes, but PyTorch's exporters also pass on a probability for each class.
fn is_soft(node: &Node) -> Result<bool> {
    let shape = node.shape(0)?;
    Ok(node.value(1)?.is_float() && shape.len() >= 2 && node.shape(1)? == shape)
}

fn scores(node: &mut Node) -> Result<Id> {
    let (shape, labels) = (node.shape(0)?, node.shape(1)?);
    // Only the rewriting of `label_smoothing` gives such labels to this operator.
    ensure!(
        !is_soft(node)?,
        "probabilities as labels cannot be smoothed here; smooth them in the data, and leave out \
         label_smoothing"
    );
    ensure!(
        shape.len() >= 2 && labels == [&shape[..1], &shape[2..]].concat(),
        "labels of shape {labels:?} do not fit scores of shape {shape:?}"
    );
    ensure!(!node.value(1)?.is_float(), "the labels are not integers");
    node.tensor(0)
}

fn cross_entropy(node: &mut Node) -> Result<Outputs> {
    let is_soft = is_soft(node)?;
    let logits = if is_soft { node.tensor(0)? } else { scores(node)? };
    let logs = log_probabilities(node.tape, logits, 1)?;
    let loss = if is_soft { expectation(node, logs)? } else { likelihood(node, logs)? };
    Ok(Outputs(vec![Value::Float(loss), Value::Float(logs)]))
}

/// With probabilities as labels, PyTorch's mean counts each example once, whatever the weights.
fn expectation(node: &mut Node, logs: Id) -> Result<Id> {
    let (labels, mut shape, by_class) = (node.any(1)?, node.shape(1)?, node.optional(2)?);
    let [rows, classes, inner] = around(&shape, 1);
    let tape = &mut *node.tape;
    let terms = tape.binary(Func::Mul, logs, labels)?;
    let mut terms = tape.reshape(terms, &[rows, classes, inner])?;
    if let Some(by_class) = by_class {
        let by_class = tape.reshape(by_class, &[classes, 1])?;
        terms = tape.binary(Func::Mul, terms, by_class)?;
    }
    let (sums, counts) = (tape.sum(terms, &[1])?, tape.filled(1.0, &[rows, 1, inner])?);
    shape.remove(1);
    reduce(node, sums, counts, &shape)
}

fn likelihood(node: &mut Node, logs: Id) -> Result<Id> {
    let (labels, shape, by_class) = (node.any(1)?, node.shape(1)?, node.optional(2)?);
    let [rows, classes, inner] = around(&node.shape(0)?, 1);
    ensure!(
        by_class.is_none() || node.shape(2)? == [classes],
        "the weights do not fit the classes"
    );
    let ignored = node.attribute("ignore_index").map(|label| label.i() as f32);
    let tape = &mut *node.tape;

    let labels = tape.reshape(labels, &[rows, 1, inner])?;
    let is_ignored = match ignored {
        None => tape.filled(0.0, &[rows, 1, inner])?,
        Some(ignored) => tape.with_scalar(Func::Equal, labels, ignored)?,
    };
    let labels = tape.binary(Func::Unless, labels, is_ignored)?;
    // A negative label is out of range, and must not count from the end as an index does.
    let is_negative = tape.with_scalar(Func::Less, labels, 0.0)?;
    let past = tape.scale(is_negative, classes as f32)?;
    let labels = tape.binary(Func::Max, labels, past)?;

    let weights = match by_class {
        Some(by_class) => tape.gather(by_class, 0, labels)?,
        None => tape.scalar(1.0)?,
    };
    let weights = tape.binary(Func::Unless, weights, is_ignored)?;
    let picked = tape.take(logs, 1, labels)?;
    // The class that stands in for an ignored label may be masked with minus infinity.
    let picked = tape.binary(Func::Unless, picked, is_ignored)?;
    let weighted = tape.binary(Func::Mul, picked, weights)?;
    reduce(node, weighted, weights, &shape)
}

/// Takes the weighted log-likelihoods and their weights, both as `[rows, 1, inner]`.
fn reduce(node: &mut Node, weighted: Id, weights: Id, shape: &[usize]) -> Result<Id> {
    let reduction = node.text("reduction").unwrap_or(b"mean");
    let tape = &mut *node.tape;
    let losses = tape.unary(Func::Neg, weighted)?;
    let total = match reduction {
        b"none" => return tape.reshape(losses, shape),
        b"sum" => tape.sum(losses, &[0, 2])?,
        b"mean" => {
            let (total, count) = (tape.sum(losses, &[0, 2])?, tape.sum(weights, &[0, 2])?);
            tape.binary(Func::Div, total, count)?
        }
        _ => return Err(invalid!("the reduction is not none, sum or mean")),
    };
    tape.reshape(total, &[])
}
