//! Sums, means and softmaxes.

use super::node::axis;
use super::{Node, Outputs, Table};
use crate::error::{Result, ensure};
use crate::ir::{Func, Id, Reduction, Tape};

pub const OPERATORS: Table = &[
    ("GlobalAveragePool", global_average_pool),
    ("LogSoftmax", |node| softmax(node, true)),
    ("ReduceMean", |node| reduce(node, mean)),
    ("ReduceSum", |node| reduce(node, sum)),
    ("Softmax", |node| softmax(node, false)),
];

fn sum(tape: &mut Tape, x: Id, axes: &[usize]) -> Result<Id> {
    tape.reduce(Reduction::Sum, x, axes)
}

fn mean(tape: &mut Tape, x: Id, axes: &[usize]) -> Result<Id> {
    let shape = tape.shape(x);
    let count: usize = axes.iter().map(|&axis| shape[axis]).product();
    let total = sum(tape, x, axes)?;
    tape.scale(total, 1.0 / count as f32)
}

fn reduce(node: &mut Node, apply: fn(&mut Tape, Id, &[usize]) -> Result<Id>) -> Result<Outputs> {
    let (x, shape) = (node.tensor(0)?, node.shape(0)?);
    let mut axes = node.axes(1, shape.len())?;
    if axes.is_empty() && node.int("noop_with_empty_axes", 0) == 0 {
        axes = (0..shape.len()).collect();
    }
    let reduced = apply(node.tape, x, &axes)?;
    if node.int("keepdims", 1) != 0 {
        return Ok(reduced.into());
    }
    let kept = (0..shape.len()).filter(|axis| !axes.contains(axis));
    let kept: Vec<usize> = kept.map(|axis| shape[axis]).collect();
    Ok(node.tape.reshape(reduced, &kept)?.into())
}

fn global_average_pool(node: &mut Node) -> Result<Outputs> {
    let (x, rank) = (node.tensor(0)?, node.shape(0)?.len());
    ensure!(rank >= 3, "the input has no axis to pool");
    Ok(mean(node.tape, x, &Vec::from_iter(2..rank))?.into())
}

fn softmax(node: &mut Node, log: bool) -> Result<Outputs> {
    let x = node.tensor(0)?;
    let axes = [axis(node.int("axis", -1), node.shape(0)?.len())?];
    let tape = &mut *node.tape;
    let peak = tape.reduce(Reduction::Max, x, &axes)?;
    let shifted = tape.binary(Func::Sub, x, peak)?;
    let powers = tape.unary(Func::Exp, shifted)?;
    let total = sum(tape, powers, &axes)?;
    if !log {
        return Ok(tape.binary(Func::Div, powers, total)?.into());
    }
    let total = tape.unary(Func::Log, total)?;
    Ok(tape.binary(Func::Sub, shifted, total)?.into())
}
