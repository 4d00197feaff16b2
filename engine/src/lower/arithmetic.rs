//! Elementwise arithmetic, on floats and on integers.

use super::{Node, Outputs, Table, Value, singular};
use crate::error::{Result, ensure, invalid};
use crate::ir::{self, Func, Id, IntFunc, Tape};
use crate::limits;
use crate::onnx::notes;
use crate::onnx::tensor::{Data, Known};

pub const OPERATORS: Table = &[
    ("Abs", |node| unary(node, Func::Abs)),
    ("Add", |node| binary(node, Func::Add, IntFunc::Add)),
    ("Ceil", ceil),
    ("Cos", |node| unary(node, Func::Cos)),
    ("Div", |node| binary(node, Func::Div, IntFunc::Div)),
    ("Erf", |node| unary(node, Func::Erf)),
    ("Erfc", complement),
    ("Exp", |node| unary(node, Func::Exp)),
    ("Floor", |node| unary(node, Func::Floor)),
    ("Log", log),
    ("Max", |node| combine(node, Func::Max, IntFunc::Max)),
    ("Mean", mean),
    ("Min", |node| combine(node, Func::Min, IntFunc::Min)),
    ("Mod", modulo),
    ("Mul", |node| binary(node, Func::Mul, IntFunc::Mul)),
    ("Neg", |node| unary(node, Func::Neg)),
    ("Pow", pow),
    ("Reciprocal", reciprocal),
    ("Round", |node| unary(node, Func::Round)),
    ("Sign", |node| unary(node, Func::Sign)),
    ("Sin", |node| unary(node, Func::Sin)),
    ("Sqrt", square_root),
    ("Sub", |node| binary(node, Func::Sub, IntFunc::Sub)),
    ("Sum", |node| combine(node, Func::Add, IntFunc::Add)),
];

pub fn unary(node: &mut Node, func: Func) -> Result<Outputs> {
    let is_float = node.value(0)?.is_float();
    let y = match func {
        Func::Abs | Func::Neg | Func::Relu if !is_float => {
            let (x, zero) = (node.any(0)?, node.tape.scalar(0.0)?);
            let other =
                if func == Func::Relu { zero } else { node.tape.exact(IntFunc::Sub, zero, x)? };
            if func == Func::Neg { other } else { node.tape.exact(IntFunc::Max, x, other)? }
        }
        _ => {
            let x = if func == Func::Sign { node.any(0)? } else { node.tensor(0)? };
            node.tape.unary(func, x)?
        }
    };
    Ok(Value::of_kind(is_float, y).into())
}

/// Folds known integers without a plan, since they hold shapes and may be an empty list.
fn fold(node: &mut Node, exact: IntFunc) -> Result<Option<Outputs>> {
    let (a, b) = (node.value(0)?, node.value(1)?);
    ensure!(a.is_float() == b.is_float(), "the inputs differ in element type");
    let (Value::Known(a), Value::Known(b), false) = (&a, &b, a.is_float()) else { return Ok(None) };
    let shape = ir::broadcast(&a.shape, &b.shape)?;
    node.spend(&shape)?;
    let (Data::Ints(a), Data::Ints(b)) = (a.broadcast(&shape).data, b.broadcast(&shape).data)
    else {
        return Ok(None);
    };
    let values: Option<_> = a.iter().zip(&*b).map(|(&a, &b)| exact.apply(a, b)).collect();
    let values = values.ok_or_else(|| invalid!("an integer is divided by 0"))?;
    Ok(Some(Known::ints(shape, values).into()))
}

fn binary(node: &mut Node, func: Func, exact: IntFunc) -> Result<Outputs> {
    if let Some(folded) = fold(node, exact)? {
        return Ok(folded);
    }
    let (a, b) = (node.any(0)?, node.any(1)?);
    if node.value(0)?.is_float() {
        return Ok(node.tape.binary(func, a, b)?.into());
    }
    // Rounding matters where a division brings the last digits forward, as in a hash. A floored
    // quotient is taken of `a - a % b`, whose bounds are a little wider than it can be.
    let is_near = exact == IntFunc::Div && node.tape.bounds(a).size() <= 2.0 * limits::WHOLE as f64;
    if func == Func::Div && node.tape.is_rounded(a) && !is_near {
        node.notes.released_fault = Some("rounds the model's integers past 2^24");
    }
    Ok(Value::Whole(node.tape.exact(exact, a, b)?).into())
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

/// The remainder has the sign of the divisor, or with `fmod` that of the dividend.
fn modulo(node: &mut Node) -> Result<Outputs> {
    let towards_zero = node.int("fmod", 0) != 0;
    if !node.value(0)?.is_float() {
        return binary(node, Func::Div, if towards_zero { IntFunc::Rem } else { IntFunc::Mod });
    }
    let (a, b) = (node.any(0)?, node.any(1)?);
    let times = quotient(node.tape, a, b, towards_zero)?;
    let covered = node.tape.binary(Func::Mul, times, b)?;
    let left = node.tape.binary(Func::Sub, a, covered)?;
    Ok(node.like(0, left)?.into())
}

/// Folds any number of inputs from the left.
fn reduce_inputs(node: &mut Node, func: Func, exact: IntFunc) -> Result<Id> {
    let (mut all, is_float) = (node.any(0)?, node.value(0)?.is_float());
    // Prediction needs no slope.
    let (is_clamp, trains) = (node.is_marked(notes::FIRST), node.mode.training.is_some());
    for input in 1..node.inputs.len() {
        let next = node.any(input)?;
        let tape = &mut *node.tape;
        all = if !is_float {
            tape.exact(exact, all, next)?
        } else if func == Func::Add || is_clamp || !trains {
            tape.binary(func, next, all)?
        } else if func == Func::Max
            && let Some(log) = singular::floored_log(tape, all, next)?
        {
            log
        } else {
            // PyTorch halves the gradient between equal values, and each order gives it to one.
            let (one, other) = (tape.binary(func, all, next)?, tape.binary(func, next, all)?);
            let (one, other) = (tape.scale(one, 0.5)?, tape.scale(other, 0.5)?);
            tape.binary(Func::Add, one, other)?
        };
    }
    Ok(all)
}

fn combine(node: &mut Node, func: Func, exact: IntFunc) -> Result<Outputs> {
    let all = reduce_inputs(node, func, exact)?;
    Ok(node.like(0, all)?.into())
}

fn mean(node: &mut Node) -> Result<Outputs> {
    let sum = reduce_inputs(node, Func::Add, IntFunc::Add)?;
    Ok(node.tape.scale(sum, 1.0 / node.inputs.len() as f32)?.into())
}

fn log(node: &mut Node) -> Result<Outputs> {
    let x = node.tensor(0)?;
    Ok(singular::log(node.tape, x)?.into())
}

fn is_norm(node: &Node, x: Id) -> bool {
    node.mode.training.is_some() && singular::is_under_norm(node.tape, x)
}

fn square_root(node: &mut Node) -> Result<Outputs> {
    let x = node.tensor(0)?;
    if is_norm(node, x) {
        Ok(singular::root(node.tape, x, 0.5)?.into())
    } else {
        unary(node, Func::Sqrt)
    }
}

/// ONNX has no `Erfc`, but tf2onnx leaves TensorFlow's in the file, for Keras's `gelu`.
fn complement(node: &mut Node) -> Result<Outputs> {
    let x = node.tensor(0)?;
    let erf = node.tape.unary(Func::Erf, x)?;
    Ok(node.tape.scalar_with(Func::Sub, 1.0, erf)?.into())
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
    let is_float = node.value(0)?.is_float();
    if !is_float && !node.value(1)?.is_float() {
        return Ok(Value::Whole(node.tape.exact(IntFunc::Pow, x, exponent)?).into());
    }
    let shape = ir::broadcast(&node.shape(0)?, &node.shape(1)?)?;
    let mut y = match node.uniform(&node.value(1)?) {
        Some(2.0) => node.tape.square(x)?,
        Some(3.0) => {
            let square = node.tape.square(x)?;
            node.tape.binary(Func::Mul, square, x)?
        }
        Some(power) if power > 0.0 && power < 1.0 && is_norm(node, x) => {
            singular::root(node.tape, x, power)?
        }
        _ => node.tape.binary(Func::Pow, x, exponent)?,
    };
    if !is_float {
        // An integer to the power of a float, which no exporter of PyTorch's writes, is computed in
        // floats. It has no value where those are not exact.
        let tape = &mut *node.tape;
        let (size, nan) = (tape.unary(Func::Abs, y)?, tape.scalar(f32::NAN)?);
        let is_exact = tape.with_scalar(Func::Less, size, (limits::WHOLE / 16) as f32)?;
        let rounded = tape.unary(Func::Round, y)?;
        y = tape.select(is_exact, rounded, nan)?;
    }
    let y = node.tape.broadcast(y, &shape)?;
    Ok(node.like(0, y)?.into())
}

fn reciprocal(node: &mut Node) -> Result<Outputs> {
    let x = node.tensor(0)?;
    Ok(node.tape.scalar_with(Func::Div, 1.0, x)?.into())
}
