//! Arithmetic and activations.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::constant::aligned;
use super::{Node, Outputs, Table, Value};
use crate::error::{Result, invalid};
use crate::ir::{Func, Op};
use crate::onnx::tensor::{Data, Known};

pub const OPERATORS: Table = &[
    ("Abs", |node| map(node, Func::Abs, 1)),
    ("Add", |node| map(node, Func::Add, 2)),
    ("Div", |node| map(node, Func::Div, 2)),
    ("Elu", elu),
    ("Erf", |node| map(node, Func::Erf, 1)),
    ("Exp", |node| map(node, Func::Exp, 1)),
    ("Gelu", gelu),
    ("LeakyRelu", leaky_relu),
    ("Log", |node| map(node, Func::Log, 1)),
    ("Mul", |node| map(node, Func::Mul, 2)),
    ("Neg", |node| map(node, Func::Neg, 1)),
    ("Pow", pow),
    ("Reciprocal", reciprocal),
    ("Relu", |node| map(node, Func::Relu, 1)),
    ("Sigmoid", |node| map(node, Func::Sigmoid, 1)),
    ("Sqrt", |node| map(node, Func::Sqrt, 1)),
    ("Sub", |node| map(node, Func::Sub, 2)),
    ("Tanh", |node| map(node, Func::Tanh, 1)),
];

fn map(node: &mut Node, func: Func, arity: usize) -> Result<Outputs> {
    // A unary function ignores its second argument, so the first can stand in for it.
    node.inputs = vec![Some(node.value(0)?), Some(node.value(arity - 1)?)];
    if node.inputs.iter().all(|input| matches!(input, Some(Value::Known(_)))) {
        return fold(node, func);
    }
    let a = node.tensor(0)?;
    if arity == 1 {
        return Ok(node.tape.unary(func, a)?.into());
    }
    let b = node.tensor(1)?;
    Ok(node.tape.binary(func, a, b)?.into())
}

fn fold(node: &mut Node, func: Func) -> Result<Outputs> {
    match aligned(node)? {
        ([Data::Floats(a), Data::Floats(b)], shape) => {
            let values = a.iter().zip(&*b).map(|(&a, &b)| func.apply(a, b));
            Ok(Known::floats(shape, values.collect()).into())
        }
        ([Data::Ints(a), Data::Ints(b)], shape) => {
            let apply: fn(i64, i64) -> Option<i64> = match func {
                Func::Abs => |a, _| a.checked_abs(),
                Func::Neg => |a, _| a.checked_neg(),
                Func::Add => i64::checked_add,
                Func::Sub => i64::checked_sub,
                Func::Mul => i64::checked_mul,
                Func::Div => i64::checked_div,
                _ => return Err(node.unsupported("on integers")),
            };
            let values: Option<_> = a.iter().zip(&*b).map(|(&a, &b)| apply(a, b)).collect();
            let values = values.ok_or_else(|| invalid!("integers overflow, or divide by 0"))?;
            Ok(Known::ints(shape, values).into())
        }
        _ => Err(invalid!("the inputs differ in element type")),
    }
}

/// The exponent alone may be an integer.
fn pow(node: &mut Node) -> Result<Outputs> {
    if let Value::Known(Known { shape, data: Data::Ints(values) }) = node.value(1)? {
        node.spend(&shape)?;
        let values = values.iter().map(|&value| value as f32).collect();
        node.inputs[1] = Some(Value::Float(node.tape.push(Op::Constant(values), &[], shape)?));
    }
    map(node, Func::Pow, 2)
}

fn reciprocal(node: &mut Node) -> Result<Outputs> {
    let (one, x) = (node.tape.scalar(1.0)?, node.tensor(0)?);
    Ok(node.tape.binary(Func::Div, one, x)?.into())
}

/// Built on `x - relu(x)`, whose slope at 0 is 1, so that the whole has PyTorch's slope there.
fn leaky_relu(node: &mut Node) -> Result<Outputs> {
    let (x, alpha) = (node.tensor(0)?, node.float("alpha", 0.01));
    let tape = &mut *node.tape;
    let above = tape.unary(Func::Relu, x)?;
    let below = tape.binary(Func::Sub, x, above)?;
    let below = tape.scale(below, alpha)?;
    Ok(tape.binary(Func::Add, above, below)?.into())
}

fn elu(node: &mut Node) -> Result<Outputs> {
    let (x, alpha) = (node.tensor(0)?, node.float("alpha", 1.0));
    let tape = &mut *node.tape;
    let above = tape.unary(Func::Relu, x)?;
    let below = tape.binary(Func::Sub, x, above)?;
    let below = tape.unary(Func::Exp, below)?;
    let below = tape.with_scalar(Func::Sub, below, 1.0)?;
    let below = tape.scale(below, alpha)?;
    Ok(tape.binary(Func::Add, above, below)?.into())
}

fn gelu(node: &mut Node) -> Result<Outputs> {
    let x = node.tensor(0)?;
    let approximate = node.text("approximate") == Some(b"tanh");
    let tape = &mut *node.tape;
    let step = if approximate {
        let square = tape.binary(Func::Mul, x, x)?;
        let factor = tape.scale(square, 0.044715)?;
        let factor = tape.with_scalar(Func::Add, factor, 1.0)?;
        let cubic = tape.binary(Func::Mul, x, factor)?;
        let scaled = tape.scale(cubic, FRAC_2_SQRT_PI * FRAC_1_SQRT_2)?;
        tape.unary(Func::Tanh, scaled)?
    } else {
        let scaled = tape.scale(x, FRAC_1_SQRT_2)?;
        tape.unary(Func::Erf, scaled)?
    };
    let step = tape.with_scalar(Func::Add, step, 1.0)?;
    let half = tape.scale(x, 0.5)?;
    Ok(tape.binary(Func::Mul, half, step)?.into())
}
