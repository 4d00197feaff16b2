//! Recognizes the formulas that exporters write for functions which PyTorch computes in one piece.
//! Taken step by step, they would overflow, or have a slope of NaN, where PyTorch's do not.

use crate::error::Result;
use crate::ir::{Func, Id, Op, Reduction, Tape};

/// How far back from a root its sum may be. An unbiased variance takes eight steps.
const MOST_STEPS: usize = 12;

/// The arguments of `x`, if it is a result of `func`. With one argument, both are that.
#[inline(never)]
fn made_by(tape: &Tape, x: Id, func: Func) -> Option<(Id, Id)> {
    let node = &tape.nodes[tape.unrepeated(x).0];
    matches!(node.op, Op::Map(own) if own == func)
        .then(|| (node.args[0], node.args[node.args.len() - 1]))
}

/// Whether a root of `x` may be a norm, a distance or a standard deviation, or a term of a norm.
pub fn is_under_norm(tape: &Tape, mut x: Id) -> bool {
    for _ in 0..MOST_STEPS {
        let node = &tape.nodes[x.0];
        match node.op {
            Op::Reduce(Reduction::Sum) | Op::Map(Func::Abs) => return true,
            Op::Map(Func::Mul) if node.args[0] == node.args[1] => return true,
            // `cdist` by a matrix product ends in a maximum with 0, which is lowered as two halves.
            Op::Map(Func::Add) => {
                let half = made_by(tape, node.args[0], Func::Mul);
                let max = half.and_then(|(max, _)| made_by(tape, max, Func::Max));
                return max.is_some_and(|(_, floor)| tape.uniform(floor) == Some(0.0));
            }
            Op::Reshape | Op::Broadcast | Op::Map(Func::Mul | Func::Div) => x = node.args[0],
            _ => break,
        }
    }
    false
}

/// `x` to a power below 1. As in PyTorch's norms, its slope at 0 is 0 and not infinite.
pub fn root(tape: &mut Tape, x: Id, exponent: f32) -> Result<Id> {
    let is_zero = tape.not(x)?;
    let safe = tape.binary(Func::Add, x, is_zero)?;
    let root = match exponent {
        0.5 => tape.unary(Func::Sqrt, safe)?,
        _ => tape.with_scalar(Func::Pow, safe, exponent)?,
    };
    tape.binary(Func::Unless, root, is_zero)
}

/// The logarithm, with `logsigmoid` and `logaddexp` kept finite.
pub fn log(tape: &mut Tape, x: Id) -> Result<Id> {
    let argument = |x: Id, func: Func| made_by(tape, x, func).map(|(a, _)| a);
    let is_one = |x: Id| tape.uniform(x) == Some(1.0);
    let complement = made_by(tape, x, Func::Sub).filter(|&(a, _)| is_one(a));
    let powers = made_by(tape, x, Func::Add)
        .and_then(|(a, b)| argument(a, Func::Exp).zip(argument(b, Func::Exp)));
    let y = if let Some(logit) = argument(x, Func::Sigmoid) {
        let negated = tape.unary(Func::Neg, logit)?;
        log_complement(tape, negated)?
    } else if let Some(logit) = complement.and_then(|(_, b)| argument(b, Func::Sigmoid)) {
        log_complement(tape, logit)?
    } else if let Some((a, b)) = powers {
        let peak = tape.binary(Func::Max, a, b)?;
        let peak = tape.finite_shift(peak)?;
        let (a, b) = (tape.binary(Func::Sub, a, peak)?, tape.binary(Func::Sub, b, peak)?);
        let (a, b) = (tape.unary(Func::Exp, a)?, tape.unary(Func::Exp, b)?);
        let total = tape.binary(Func::Add, a, b)?;
        let log = tape.unary(Func::Log, total)?;
        tape.binary(Func::Add, log, peak)?
    } else {
        tape.unary(Func::Log, x)?
    };
    tape.broadcast(y, &tape.shape(x))
}

/// `log(1 - sigmoid(logit))`.
fn log_complement(tape: &mut Tape, logit: Id) -> Result<Id> {
    let soft = tape.unary(Func::Softplus, logit)?;
    tape.unary(Func::Neg, soft)
}

/// `binary_cross_entropy` keeps its logarithms above -100, and divides its slope by `p (1 - p)` or
/// by 1e-12, whichever is more. If `log` is a logarithm, gives that form of it.
pub fn floored_log(tape: &mut Tape, log: Id, floor: Id) -> Result<Option<Id>> {
    let argument = |x: Id, func: Func| made_by(tape, x, func).map(|(a, _)| a);
    let steps = [Func::Neg, Func::Softplus, Func::Neg];
    let p = match (argument(log, Func::Log), steps.into_iter().try_fold(log, argument)) {
        _ if tape.uniform(floor) != Some(-100.0) => return Ok(None),
        (Some(p), _) => p,
        (None, Some(logit)) => tape.unary(Func::Sigmoid, logit)?,
        (None, None) => return Ok(None),
    };
    let (log, fixed) = (tape.detach(log)?, tape.detach(p)?);
    let rest = tape.scalar_with(Func::Sub, 1.0, fixed)?;
    let spread = tape.binary(Func::Mul, fixed, rest)?;
    let spread = tape.with_scalar(Func::Max, spread, 1e-12)?;
    let slope = tape.binary(Func::Div, rest, spread)?;
    let zero = tape.binary(Func::Sub, p, fixed)?;
    let zero = tape.binary(Func::Mul, zero, slope)?;
    let value = tape.binary(Func::Max, log, floor)?;
    tape.binary(Func::Add, value, zero).map(Some)
}
