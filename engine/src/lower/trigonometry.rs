//! Functions of angles that have no kernel, written with those that have one.

use std::f32::consts::FRAC_PI_2;

use super::{Node, Outputs, Table};
use crate::error::Result;
use crate::ir::{Func, Id, Tape};

pub const OPERATORS: Table = &[
    ("Acos", |node| apply(node, arc_cosine)),
    ("Asin", |node| apply(node, arc_sine)),
    ("Atan", |node| apply(node, arc_tangent)),
    ("Cosh", |node| apply(node, cosh)),
    ("Sinh", |node| apply(node, sinh)),
    ("Tan", |node| apply(node, tangent)),
];

#[inline(never)]
fn apply(node: &mut Node, function: fn(&mut Tape, Id) -> Result<Id>) -> Result<Outputs> {
    let x = node.tensor(0)?;
    Ok(function(node.tape, x)?.into())
}

fn tangent(tape: &mut Tape, x: Id) -> Result<Id> {
    let (sine, cosine) = (tape.unary(Func::Sin, x)?, tape.unary(Func::Cos, x)?);
    tape.binary(Func::Div, sine, cosine)
}

fn cosh(tape: &mut Tape, x: Id) -> Result<Id> {
    let negated = tape.unary(Func::Neg, x)?;
    let (rising, falling) = (tape.unary(Func::Exp, x)?, tape.unary(Func::Exp, negated)?);
    let sum = tape.binary(Func::Add, rising, falling)?;
    tape.scale(sum, 0.5)
}

/// Near 0, a difference of exponentials would lose its digits.
fn sinh(tape: &mut Tape, x: Id) -> Result<Id> {
    let (ratio, cosh) = (tape.unary(Func::Tanh, x)?, cosh(tape, x)?);
    tape.binary(Func::Mul, ratio, cosh)
}

/// `x / (1 + sqrt(1 + sign * x²))`: the tangent of half the angle whose tangent is `x`, for a sign
/// of 1, or whose sine is `x`, for -1.
fn halve(tape: &mut Tape, x: Id, sign: f32) -> Result<Id> {
    let square = tape.square(x)?;
    let square = tape.scale(square, sign)?;
    let sum = tape.with_scalar(Func::Add, square, 1.0)?;
    let root = tape.unary(Func::Sqrt, sum)?;
    let divisor = tape.with_scalar(Func::Add, root, 1.0)?;
    tape.binary(Func::Div, x, divisor)
}

/// An eighth of the angle has a tangent below 0.2, for which five terms of the series are enough.
fn angle(tape: &mut Tape, x: Id, sign: f32) -> Result<Id> {
    let mut eighth = x;
    for sign in [sign, 1.0, 1.0] {
        eighth = halve(tape, eighth, sign)?;
    }
    let (square, mut series) = (tape.square(eighth)?, tape.scalar(8.0 / 9.0)?);
    for term in [8.0 / 7.0, 8.0 / 5.0, 8.0 / 3.0, 8.0] {
        series = tape.binary(Func::Mul, series, square)?;
        series = tape.scalar_with(Func::Sub, term, series)?;
    }
    tape.binary(Func::Mul, series, eighth)
}

fn arc_tangent(tape: &mut Tape, x: Id) -> Result<Id> {
    // `atan2` divides by 0, and the square must stay finite.
    const STEEPEST: f32 = 1e12;
    let x = tape.with_scalar(Func::Min, x, STEEPEST)?;
    let x = tape.with_scalar(Func::Max, x, -STEEPEST)?;
    angle(tape, x, 1.0)
}

fn arc_sine(tape: &mut Tape, x: Id) -> Result<Id> {
    angle(tape, x, -1.0)
}

fn arc_cosine(tape: &mut Tape, x: Id) -> Result<Id> {
    let angle = arc_sine(tape, x)?;
    tape.scalar_with(Func::Sub, FRAC_PI_2, angle)
}
