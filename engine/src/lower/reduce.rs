//! Reductions, running sums and softmaxes.

use super::node::axis;
use super::{Node, Outputs, Table, Value};
use crate::error::{Result, ensure};
use crate::ir::{Func, Id, Reduction, Tape};
use crate::onnx::tensor::{Data, Known};

pub const OPERATORS: Table = &[
    ("ArgMax", |node| arg_extreme(node, Func::Copy)),
    ("ArgMin", |node| arg_extreme(node, Func::Neg)),
    ("CumSum", running_sum),
    ("GlobalAveragePool", |node| global_pool(node, &Tape::mean)),
    ("GlobalMaxPool", |node| global_pool(node, &max)),
    ("LogSoftmax", log_softmax),
    ("ReduceL1", |node| reduce(node, &|tape, x, axes| norm(tape, x, axes, 1))),
    ("ReduceL2", |node| reduce(node, &|tape, x, axes| norm(tape, x, axes, 2))),
    ("ReduceLogSum", |node| reduce(node, &log_sum)),
    ("ReduceLogSumExp", |node| reduce(node, &log_sum_exp)),
    ("ReduceMax", |node| reduce(node, &max)),
    ("ReduceMean", |node| node.tensor(0).and_then(|_| reduce(node, &Tape::mean))),
    ("ReduceMin", |node| reduce(node, &min)),
    ("ReduceProd", reduce_product),
    ("ReduceSum", |node| reduce(node, &Tape::sum)),
    ("ReduceSumSquare", |node| reduce(node, &sum_of_squares)),
    ("Softmax", softmax),
];

/// Keeps the reduced axes, with length 1.
type Reducer<'a> = &'a dyn Fn(&mut Tape, Id, &[usize]) -> Result<Id>;

fn max(tape: &mut Tape, x: Id, axes: &[usize]) -> Result<Id> {
    tape.reduce(Reduction::Max, x, axes)
}

fn min(tape: &mut Tape, x: Id, axes: &[usize]) -> Result<Id> {
    let negated = tape.unary(Func::Neg, x)?;
    let peak = max(tape, negated, axes)?;
    tape.unary(Func::Neg, peak)
}

/// `|x|` to the power `p`.
pub fn power(tape: &mut Tape, x: Id, p: i64) -> Result<Id> {
    if p == 2 {
        return tape.square(x);
    }
    let size = tape.unary(Func::Abs, x)?;
    if p == 1 { Ok(size) } else { tape.with_scalar(Func::Pow, size, p as f32) }
}

/// The `p`th root. As in PyTorch's norms, its slope at 0 is 0 and not infinite.
pub fn root(tape: &mut Tape, x: Id, p: i64) -> Result<Id> {
    if p == 1 {
        return Ok(x);
    }
    let is_zero = tape.not(x)?;
    let safe = tape.binary(Func::Add, x, is_zero)?;
    let root = match p {
        2 => tape.unary(Func::Sqrt, safe)?,
        _ => tape.with_scalar(Func::Pow, safe, 1.0 / p as f32)?,
    };
    tape.binary(Func::Unless, root, is_zero)
}

fn norm(tape: &mut Tape, x: Id, axes: &[usize], p: i64) -> Result<Id> {
    let powers = power(tape, x, p)?;
    let total = tape.sum(powers, axes)?;
    root(tape, total, p)
}

fn sum_of_squares(tape: &mut Tape, x: Id, axes: &[usize]) -> Result<Id> {
    let squares = tape.square(x)?;
    tape.sum(squares, axes)
}

fn log_sum(tape: &mut Tape, x: Id, axes: &[usize]) -> Result<Id> {
    let total = tape.sum(x, axes)?;
    tape.unary(Func::Log, total)
}

fn log_sum_exp(tape: &mut Tape, x: Id, axes: &[usize]) -> Result<Id> {
    let peak = max(tape, x, axes)?;
    // Values that are all masked then give minus infinity, and not NaN.
    let peak = tape.with_scalar(Func::Max, peak, f32::MIN)?;
    let peak = tape.detach(peak)?;
    let shifted = tape.binary(Func::Sub, x, peak)?;
    let powers = tape.unary(Func::Exp, shifted)?;
    let log = log_sum(tape, powers, axes)?;
    tape.binary(Func::Add, log, peak)
}

/// Multiplies the halves of each axis until one entry is left.
fn product(tape: &mut Tape, mut x: Id, axes: &[usize]) -> Result<Id> {
    for &axis in axes {
        while let len @ 2.. = tape.shape(x)[axis] {
            let (half, one) = (len.div_ceil(2), tape.scalar(1.0)?);
            let (low, high) = (tape.slice(x, axis, 0, half)?, tape.slice(x, axis, half, len / 2)?);
            let high = tape.pad(high, axis, [0, len % 2], one)?;
            x = tape.binary(Func::Mul, low, high)?;
        }
    }
    Ok(x)
}

/// Exporters count a tensor's values with it, which `f32` may not hold, and the list may be empty.
fn reduce_product(node: &mut Node) -> Result<Outputs> {
    if let Value::Known(Known { shape, data: Data::Ints(values) }) = node.value(0)?
        && matches!(shape[..], [0..=crate::limits::RANK])
        && node.int("noop_with_empty_axes", 0) == 0
        && let Some(product) = values.iter().try_fold(1i64, |all, &one| all.checked_mul(one))
    {
        let shape = vec![1; usize::from(node.int("keepdims", 1) != 0)];
        return Ok(Known::ints(shape, vec![product]).into());
    }
    reduce(node, &product)
}

fn reduce(node: &mut Node, apply: Reducer) -> Result<Outputs> {
    let (x, rank) = (node.any(0)?, node.shape(0)?.len());
    let mut axes = node.axes(1, rank)?;
    if axes.is_empty() && node.int("noop_with_empty_axes", 0) == 0 {
        axes = (0..rank).collect();
    }
    let reduced = apply(node.tape, x, &axes)?;
    let reduced = drop_axes(node, reduced, &axes)?;
    Ok(node.like(0, reduced)?.into())
}

/// Unless the node keeps them.
fn drop_axes(node: &mut Node, x: Id, axes: &[usize]) -> Result<Id> {
    let (shape, keeps) = (node.tape.shape(x), node.int("keepdims", 1) != 0);
    let kept = (0..shape.len()).filter(|axis| keeps || !axes.contains(axis));
    node.tape.reshape(x, &kept.map(|axis| shape[axis]).collect::<Vec<_>>())
}

fn arg_extreme(node: &mut Node, first: Func) -> Result<Outputs> {
    let (x, axis, last) = (node.any(0)?, node.axis(0)?, node.int("select_last_index", 0) != 0);
    let x = node.tape.unary(first, x)?;
    let best = node.tape.arg_max(x, axis, last)?;
    Ok(Value::Whole(drop_axes(node, best, &[axis])?).into())
}

fn global_pool(node: &mut Node, apply: Reducer) -> Result<Outputs> {
    let (x, rank) = (node.tensor(0)?, node.shape(0)?.len());
    ensure!(rank >= 3, "the input has no axis to pool");
    Ok(apply(node.tape, x, &Vec::from_iter(2..rank))?.into())
}

/// Adds the tensor to itself shifted by 1, 2, 4… entries.
fn running_sum(node: &mut Node) -> Result<Outputs> {
    let (mut x, shape) = (node.any(0)?, node.shape(0)?);
    let axis = axis(node.number(1)? as i64, shape.len())?;
    let (len, backwards) = (shape[axis], node.int("reverse", 0) != 0);
    let shift = |tape: &mut Tape, x: Id, by: usize| {
        if by == len {
            return tape.filled(0.0, &shape);
        }
        let kept = tape.slice(x, axis, if backwards { by } else { 0 }, len - by)?;
        let zero = tape.scalar(0.0)?;
        tape.pad(kept, axis, if backwards { [0, by] } else { [by, 0] }, zero)
    };
    if node.int("exclusive", 0) != 0 {
        x = shift(node.tape, x, 1)?;
    }
    for by in (0..).map(|round| 1 << round).take_while(|&by| by < len) {
        let shifted = shift(node.tape, x, by)?;
        x = node.tape.binary(Func::Add, x, shifted)?;
    }
    Ok(node.like(0, x)?.into())
}

fn softmax(node: &mut Node) -> Result<Outputs> {
    let (x, axis) = (node.tensor(0)?, node.axis(-1)?);
    Ok(node.tape.softmax(x, axis)?.into())
}

fn log_softmax(node: &mut Node) -> Result<Outputs> {
    let (x, axis) = (node.tensor(0)?, node.axis(-1)?);
    Ok(log_probabilities(node.tape, x, axis)?.into())
}

pub fn log_probabilities(tape: &mut Tape, logits: Id, axis: usize) -> Result<Id> {
    let shifted = tape.shifted(logits, axis)?;
    let powers = tape.unary(Func::Exp, shifted)?;
    let log = log_sum(tape, powers, &[axis])?;
    tape.binary(Func::Sub, shifted, log)
}
