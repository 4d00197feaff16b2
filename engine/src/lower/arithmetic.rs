//! Elementwise arithmetic, on floats and on integers.

use super::{Node, Outputs, Table, Value};
use crate::error::{Result, ensure, invalid};
use crate::ir::{self, Func, Id, Op, Tape};
use crate::onnx::tensor::{Data, Known};

pub const OPERATORS: Table = &[
    ("Abs", |node| unary(node, Func::Abs)),
    ("Add", |node| binary(node, Func::Add, i64::checked_add)),
    ("Ceil", ceil),
    ("Cos", |node| unary(node, Func::Cos)),
    ("Div", divide),
    ("Erf", |node| unary(node, Func::Erf)),
    ("Exp", |node| unary(node, Func::Exp)),
    ("Floor", |node| unary(node, Func::Floor)),
    ("Log", log),
    ("Max", |node| combine(node, Func::Max)),
    ("Mean", mean),
    ("Min", |node| combine(node, Func::Min)),
    ("Mod", modulo),
    ("Mul", |node| binary(node, Func::Mul, i64::checked_mul)),
    ("Neg", |node| unary(node, Func::Neg)),
    ("Pow", pow),
    ("Reciprocal", reciprocal),
    ("Round", |node| unary(node, Func::Round)),
    ("Sign", |node| unary(node, Func::Sign)),
    ("Sin", |node| unary(node, Func::Sin)),
    ("Sqrt", |node| unary(node, Func::Sqrt)),
    ("Sub", |node| binary(node, Func::Sub, i64::checked_sub)),
    ("Sum", |node| combine(node, Func::Add)),
];

/// Integer arithmetic, with `None` for an overflow.
type Exact = fn(i64, i64) -> Option<i64>;

pub fn unary(node: &mut Node, func: Func) -> Result<Outputs> {
    let keeps_whole = matches!(func, Func::Abs | Func::Neg | Func::Sign | Func::Relu);
    let x = if keeps_whole { node.any(0)? } else { node.tensor(0)? };
    let y = node.tape.unary(func, x)?;
    Ok(node.like(0, y)?.into())
}

/// Folds known integers exactly, since a shape or a bound may be past what `f32` holds.
fn fold(node: &mut Node, exact: Exact) -> Result<Option<Outputs>> {
    let (a, b) = (node.value(0)?, node.value(1)?);
    ensure!(a.is_float() == b.is_float(), "the inputs differ in element type");
    let (Value::Known(a), Value::Known(b), false) = (&a, &b, a.is_float()) else { return Ok(None) };
    let shape = ir::broadcast(&a.shape, &b.shape)?;
    node.spend(&shape)?;
    let (Data::Ints(a), Data::Ints(b)) = (a.broadcast(&shape).data, b.broadcast(&shape).data)
    else {
        return Ok(None);
    };
    let values: Option<_> = a.iter().zip(&*b).map(|(&a, &b)| exact(a, b)).collect();
    let values = values.ok_or_else(|| invalid!("integers overflow, or divide by 0"))?;
    Ok(Some(Known::ints(shape, values).into()))
}

fn binary(node: &mut Node, func: Func, exact: Exact) -> Result<Outputs> {
    if let Some(folded) = fold(node, exact)? {
        return Ok(folded);
    }
    let (a, b) = (node.any(0)?, node.any(1)?);
    let y = node.tape.binary(func, a, b)?;
    Ok(node.like(0, y)?.into())
}

/// `a / b`, rounded down or towards 0. A GPU's quotient may be off in its last places, so it is
/// rounded to the nearest and then corrected by the remainder.
fn quotient(tape: &mut Tape, a: Id, b: Id, towards_zero: bool) -> Result<Id> {
    let ratio = tape.binary(Func::Div, a, b)?;
    let nearest = tape.unary(Func::Round, ratio)?;
    let covered = tape.binary(Func::Mul, nearest, b)?;
    let left = tape.binary(Func::Sub, a, covered)?;
    let side = tape.unary(Func::Sign, if towards_zero { a } else { b })?;
    let left = tape.binary(Func::Mul, left, side)?;
    let mut excess = tape.with_scalar(Func::Less, left, 0.0)?;
    if towards_zero {
        let sign = tape.unary(Func::Sign, nearest)?;
        excess = tape.binary(Func::Mul, excess, sign)?;
    }
    let whole = tape.binary(Func::Sub, nearest, excess)?;
    tape.detach(whole)
}

fn divide(node: &mut Node) -> Result<Outputs> {
    if node.value(0)?.is_float() {
        return binary(node, Func::Div, i64::checked_div);
    }
    if let Some(folded) = fold(node, i64::checked_div)? {
        return Ok(folded);
    }
    let (a, b) = (node.any(0)?, node.any(1)?);
    Ok(Value::Whole(quotient(node.tape, a, b, true)?).into())
}

/// The remainder has the sign of the divisor, or with `fmod` that of the dividend.
fn modulo(node: &mut Node) -> Result<Outputs> {
    let towards_zero = node.int("fmod", 0) != 0;
    let floored: Exact = |a, b| a.checked_rem(b)?.checked_add(b)?.checked_rem(b);
    if let Some(folded) = fold(node, if towards_zero { i64::checked_rem } else { floored })? {
        return Ok(folded);
    }
    let (a, b) = (node.any(0)?, node.any(1)?);
    let times = quotient(node.tape, a, b, towards_zero)?;
    let covered = node.tape.binary(Func::Mul, times, b)?;
    let left = node.tape.binary(Func::Sub, a, covered)?;
    Ok(node.like(0, left)?.into())
}

/// Folds any number of inputs from the left.
fn reduce_inputs(node: &mut Node, func: Func) -> Result<Id> {
    let mut all = node.any(0)?;
    for input in 1..node.inputs.len() {
        let (before, next) = (all, node.any(input)?);
        all = node.tape.binary(func, before, next)?;
        if func != Func::Add && node.value(0)?.is_float() {
            // PyTorch halves the gradient between equal values, and each order gives it to one.
            let other = node.tape.binary(func, next, before)?;
            let (one, other) = (node.tape.scale(all, 0.5)?, node.tape.scale(other, 0.5)?);
            all = node.tape.binary(Func::Add, one, other)?;
        }
    }
    Ok(all)
}

fn combine(node: &mut Node, func: Func) -> Result<Outputs> {
    let all = reduce_inputs(node, func)?;
    Ok(node.like(0, all)?.into())
}

fn mean(node: &mut Node) -> Result<Outputs> {
    let sum = reduce_inputs(node, Func::Add)?;
    Ok(node.tape.scale(sum, 1.0 / node.inputs.len() as f32)?.into())
}

/// Exporters write `logsigmoid` as two nodes, and the sigmoid between them underflows to 0.
fn log(node: &mut Node) -> Result<Outputs> {
    let x = node.tensor(0)?;
    let source = &node.tape.nodes[x.0];
    let (Op::Map(Func::Sigmoid), &[logit]) = (&source.op, &source.args[..]) else {
        return unary(node, Func::Log);
    };
    let negated = node.tape.unary(Func::Neg, logit)?;
    let soft = node.tape.unary(Func::Softplus, negated)?;
    Ok(node.tape.unary(Func::Neg, soft)?.into())
}

fn ceil(node: &mut Node) -> Result<Outputs> {
    let x = node.tensor(0)?;
    let negated = node.tape.unary(Func::Neg, x)?;
    let floor = node.tape.unary(Func::Floor, negated)?;
    Ok(node.tape.unary(Func::Neg, floor)?.into())
}

/// Squares and cubes, as in a norm or an approximate Gelu, are many times faster as products.
fn pow(node: &mut Node) -> Result<Outputs> {
    let (x, exponent) = (node.any(0)?, node.any(1)?);
    let shape = ir::broadcast(&node.shape(0)?, &node.shape(1)?)?;
    let mut y = match node.uniform(&node.value(1)?) {
        Some(2.0) => node.tape.square(x)?,
        Some(3.0) => {
            let square = node.tape.square(x)?;
            node.tape.binary(Func::Mul, square, x)?
        }
        _ => node.tape.binary(Func::Pow, x, exponent)?,
    };
    if !node.value(0)?.is_float() {
        y = node.tape.unary(Func::Round, y)?;
    }
    let y = node.tape.broadcast(y, &shape)?;
    Ok(node.like(0, y)?.into())
}

fn reciprocal(node: &mut Node) -> Result<Outputs> {
    let x = node.tensor(0)?;
    Ok(node.tape.scalar_with(Func::Div, 1.0, x)?.into())
}
