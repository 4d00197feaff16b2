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

fn scores(node: &mut Node) -> Result<Id> {
    let (shape, labels) = (node.shape(0)?, node.shape(1)?);
    ensure!(
        shape.len() >= 2 && labels == [&shape[..1], &shape[2..]].concat(),
        "labels of shape {labels:?} do not fit scores of shape {shape:?}"
    );
    ensure!(!node.value(1)?.is_float(), "the labels are not integers");
    node.tensor(0)
}

fn cross_entropy(node: &mut Node) -> Result<Outputs> {
    let logits = scores(node)?;
    let logs = log_probabilities(node.tape, logits, 1)?;
    Ok(Outputs(vec![Value::Float(likelihood(node, logs)?), Value::Float(logs)]))
}

fn likelihood(node: &mut Node, logs: Id) -> Result<Id> {
    let (labels, shape, by_class) = (node.any(1)?, node.shape(1)?, node.optional(2)?);
    let [rows, classes, inner] = around(&node.shape(0)?, 1);
    ensure!(
        by_class.is_none() || node.shape(2)? == [classes],
        "the weights do not fit the classes"
    );
    let ignored = node.attribute("ignore_index").map(|label| label.i() as f32);
    let reduction = node.text("reduction").unwrap_or(b"mean");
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
    let losses = tape.unary(Func::Neg, weighted)?;
    let total = match reduction {
        b"none" => return tape.reshape(losses, &shape),
        b"sum" => tape.sum(losses, &[0, 2])?,
        b"mean" => {
            let (total, count) = (tape.sum(losses, &[0, 2])?, tape.sum(weights, &[0, 2])?);
            tape.binary(Func::Div, total, count)?
        }
        _ => return Err(invalid!("the reduction is not none, sum or mean")),
    };
    tape.reshape(total, &[])
}
