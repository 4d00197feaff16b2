//! Activations. At a kink, each has the slope that PyTorch gives it there.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::arithmetic::unary;
use super::{Node, Outputs, Table};
use crate::error::Result;
use crate::ir::{Func, Id, IntFunc, Tape};
use crate::onnx::notes;

pub const OPERATORS: Table = &[
    ("Celu", |node| exponential(node, node.float("alpha", 1.0), true, 1.0)),
    ("Clip", clip),
    ("Elu", |node| exponential(node, node.float("alpha", 1.0), false, 1.0)),
    ("Gelu", gelu),
    ("HardSigmoid", hard_sigmoid),
    ("HardSwish", |node| times_itself(node, |tape, x| ramp(tape, x, 1.0 / 6.0, 0.5))),
    ("LeakyRelu", leaky_relu),
    ("Mish", |node| times_itself(node, mish_gate)),
    ("PRelu", leaky_relu),
    ("Relu", |node| unary(node, Func::Relu)),
    ("Selu", |node| {
        exponential(node, node.float("alpha", 1.673_263_2), false, node.float("gamma", 1.050_701))
    }),
    ("Sigmoid", |node| unary(node, Func::Sigmoid)),
    ("Softplus", |node| unary(node, Func::Softplus)),
    ("Softsign", softsign),
    ("Tanh", |node| unary(node, Func::Tanh)),
    ("ThresholdedRelu", thresholded_relu),
];

/// The parts of `x` above and below 0. The second has the slope at 0.
fn halves(tape: &mut Tape, x: Id) -> Result<(Id, Id)> {
    Ok((tape.unary(Func::Relu, x)?, tape.binary(Func::Unless, x, x)?))
}

fn leaky_relu(node: &mut Node) -> Result<Outputs> {
    let x = node.tensor(0)?;
    let slope = match node.optional(1)? {
        Some(slope) => slope,
        None => node.tape.scalar(node.float("alpha", 0.01))?,
    };
    let (above, below) = halves(node.tape, x)?;
    let below = node.tape.binary(Func::Mul, below, slope)?;
    Ok(node.tape.binary(Func::Add, above, below)?.into())
}

/// `gamma` times Elu. Celu also divides the exponent by `alpha`.
fn exponential(node: &mut Node, alpha: f32, is_celu: bool, gamma: f32) -> Result<Outputs> {
    let x = node.tensor(0)?;
    let tape = &mut *node.tape;
    let (above, below) = halves(tape, x)?;
    let below = tape.scale(below, if is_celu { 1.0 / alpha } else { 1.0 })?;
    let below = tape.unary(Func::Exp, below)?;
    let below = tape.with_scalar(Func::Sub, below, 1.0)?;
    let below = tape.scale(below, alpha)?;
    let y = tape.binary(Func::Add, above, below)?;
    Ok(tape.scale(y, gamma)?.into())
}

/// A value on a bound gets the gradient in `clamp`, and none in Hardtanh and ReLU6, which have both
/// bounds.
fn clip(node: &mut Node) -> Result<Outputs> {
    let (mut x, is_float) = (node.any(0)?, node.value(0)?.is_float());
    let is_clamp = node.is_marked(notes::FIRST) || node.has(1) != node.has(2);
    for (input, func, exact) in [(1, Func::Max, IntFunc::Max), (2, Func::Min, IntFunc::Min)] {
        x = match node.optional(input)? {
            None => x,
            Some(bound) if !is_float => node.tape.exact(exact, x, bound)?,
            Some(bound) if is_clamp => node.tape.binary(func, bound, x)?,
            Some(bound) => node.tape.binary(func, x, bound)?,
        };
    }
    Ok(node.like(0, x)?.into())
}

/// `slope * x + offset`, kept between 0 and 1.
fn ramp(tape: &mut Tape, x: Id, slope: f32, offset: f32) -> Result<Id> {
    let y = tape.scale(x, slope)?;
    let y = tape.with_scalar(Func::Add, y, offset)?;
    let y = tape.unary(Func::Relu, y)?;
    tape.with_scalar(Func::Min, y, 1.0)
}

fn hard_sigmoid(node: &mut Node) -> Result<Outputs> {
    let (x, slope, offset) = (node.tensor(0)?, node.float("alpha", 0.2), node.float("beta", 0.5));
    Ok(ramp(node.tape, x, slope, offset)?.into())
}

fn times_itself(node: &mut Node, gate: fn(&mut Tape, Id) -> Result<Id>) -> Result<Outputs> {
    let x = node.tensor(0)?;
    let gate = gate(node.tape, x)?;
    Ok(node.tape.binary(Func::Mul, x, gate)?.into())
}

fn mish_gate(tape: &mut Tape, x: Id) -> Result<Id> {
    let soft = tape.unary(Func::Softplus, x)?;
    tape.unary(Func::Tanh, soft)
}

fn gelu(node: &mut Node) -> Result<Outputs> {
    if node.text("approximate") != Some(b"tanh") {
        return unary(node, Func::Gelu);
    }
    // (1 + tanh(u)) / 2 is the sigmoid of 2u.
    times_itself(node, |tape, x| {
        let slope = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
        let square = tape.square(x)?;
        let factor = tape.scale(square, 0.044715 * slope)?;
        let factor = tape.with_scalar(Func::Add, factor, slope)?;
        let cubic = tape.binary(Func::Mul, x, factor)?;
        tape.unary(Func::Sigmoid, cubic)
    })
}

fn softsign(node: &mut Node) -> Result<Outputs> {
    let x = node.tensor(0)?;
    let size = node.tape.unary(Func::Abs, x)?;
    let size = node.tape.with_scalar(Func::Add, size, 1.0)?;
    Ok(node.tape.binary(Func::Div, x, size)?.into())
}

fn thresholded_relu(node: &mut Node) -> Result<Outputs> {
    let (x, threshold) = (node.tensor(0)?, node.float("alpha", 1.0));
    let margin = node.tape.with_scalar(Func::Sub, x, threshold)?;
    Ok(node.tape.binary(Func::Gate, x, margin)?.into())
}
