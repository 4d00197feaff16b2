//! Reductions, running sums and softmaxes.

use super::node::axis;
use super::{Node, Outputs, Table, Value, singular};
use crate::error::{Result, ensure};
use crate::ir::{Func, Id, IntFunc, Reduction, RowFunc, Tape, around};
use crate::onnx::notes;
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
    ("ReduceMax", |node| extreme(node, IntFunc::Max)),
    ("ReduceMean", |node| reduce(node, &Tape::mean)),
    ("ReduceMin", |node| extreme(node, IntFunc::Min)),
    ("ReduceProd", reduce_product),
    ("ReduceSum", |node| reduce_any(node, &Tape::sum, IntFunc::Add)),
    ("ReduceSumSquare", |node| reduce(node, &sum_of_squares)),
    ("Softmax", softmax),
];

/// Keeps the reduced axes, with length 1.
type Reducer<'a> = &'a dyn Fn(&mut Tape, Id, &[usize]) -> Result<Id>;

fn max(tape: &mut Tape, x: Id, axes: &[usize]) -> Result<Id> {
    tape.reduce(Reduction::Max, x, axes)
}

/// The maximum, whose gradient goes to the first of equal values in row-major order.
fn first_max(tape: &mut Tape, mut x: Id, axes: &[usize]) -> Result<Id> {
    for axis in (0..tape.shape(x).len()).rev().filter(|axis| axes.contains(axis)) {
        let (peak, best) = (max(tape, x, &[axis])?, tape.arg_max(x, axis, false)?);
        let best = tape.reshape(best, &around(&tape.shape(peak), axis))?;
        let taken = tape.take(x, axis, best)?;
        let taken = tape.reshape(taken, &tape.shape(peak))?;
        // They are equal, unless a NaN made the peak NaN.
        let peak = tape.detach(peak)?;
        x = tape.binary(Func::Max, peak, taken)?;
    }
    Ok(x)
}

fn extreme(node: &mut Node, func: IntFunc) -> Result<Outputs> {
    let picks_first = node.is_marked(notes::FIRST) && node.mode.training.is_some();
    let max = if picks_first { first_max } else { max };
    let min = |tape: &mut Tape, x: Id, axes: &[usize]| {
        let negated = tape.unary(Func::Neg, x)?;
        let peak = max(tape, negated, axes)?;
        tape.unary(Func::Neg, peak)
    };
    reduce_any(node, if func == IntFunc::Max { &max } else { &min }, func)
}

/// `|x|` to the power `p`.
pub fn power(tape: &mut Tape, x: Id, p: i64) -> Result<Id> {
    if p == 2 {
        return tape.square(x);
    }
    let size = tape.unary(Func::Abs, x)?;
    if p == 1 { Ok(size) } else { tape.with_scalar(Func::Pow, size, p as f32) }
}

/// The `p`th root, as in a norm.
pub fn root(tape: &mut Tape, x: Id, p: i64) -> Result<Id> {
    if p == 1 { Ok(x) } else { singular::root(tape, x, 1.0 / p as f32) }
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
    let peak = tape.finite_shift(peak)?;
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
    reduce_any(node, &product, IntFunc::Mul)
}

fn reduce(node: &mut Node, apply: Reducer) -> Result<Outputs> {
    node.tensor(0)?;
    reduce_axes(node, apply)
}

/// For the reductions that also take integers.
fn reduce_any(node: &mut Node, apply: Reducer, exact: IntFunc) -> Result<Outputs> {
    if node.value(0)?.is_float() {
        return reduce_axes(node, apply);
    }
    reduce_axes(node, &|tape, x, axes| {
        axes.iter().try_fold(x, |x, &axis| tape.exact_along(exact, x, axis, false))
    })
}

fn reduce_axes(node: &mut Node, apply: Reducer) -> Result<Outputs> {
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
    let (mut x, axis, last) = (node.any(0)?, node.axis(0)?, node.int("select_last_index", 0) != 0);
    if node.tape.is_rounded(x) {
        let func = if first == Func::Neg { IntFunc::Min } else { IntFunc::Max };
        let best = node.tape.exact_along(func, x, axis, false)?;
        x = node.tape.exact(IntFunc::Compare, x, best)?;
    }
    let x = node.tape.unary(first, x)?;
    let best = node.tape.arg_max(x, axis, last)?;
    Ok(Value::Whole(drop_axes(node, best, &[axis])?).into())
}

fn global_pool(node: &mut Node, apply: Reducer) -> Result<Outputs> {
    let (x, rank) = (node.tensor(0)?, node.shape(0)?.len());
    ensure!(rank >= 3, "the input has no axis to pool");
    Ok(apply(node.tape, x, &Vec::from_iter(2..rank))?.into())
}

/// For floats, adds the tensor to itself shifted by 1, 2, 4… entries.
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
    if !node.value(0)?.is_float() {
        let flip = |tape: &mut Tape, x: Id| {
            if !backwards {
                return Ok(x);
            }
            let places = tape.iota(len, 0, 1)?;
            let places = tape.scalar_with(Func::Sub, (len - 1) as f32, places)?;
            tape.gather(x, axis, places)
        };
        let x = flip(node.tape, x)?;
        let sums = node.tape.exact_along(IntFunc::Add, x, axis, true)?;
        return Ok(Value::Whole(flip(node.tape, sums)?).into());
    }
    for by in (0..).map(|round| 1 << round).take_while(|&by| by < len) {
        let shifted = shift(node.tape, x, by)?;
        x = node.tape.binary(Func::Add, x, shifted)?;
    }
    Ok(x.into())
}

fn softmax(node: &mut Node) -> Result<Outputs> {
    let (x, axis) = (node.tensor(0)?, node.axis(-1)?);
    let func =
        if node.is_marked(notes::MASKED) { RowFunc::MaskedSoftmax } else { RowFunc::Softmax };
    Ok(node.tape.softmax(func, x, axis)?.into())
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
