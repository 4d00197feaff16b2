//! Turns probabilities back into the logits and logarithms that losses are computed from.
//!
//! Where an output comes straight from a sigmoid or a softmax, they are taken from before it, so
//! that a confident mistake keeps its loss and its gradient.

use crate::error::Result;
use crate::graph::Form;
use crate::ir::{Func, Id, Op, RowFunc, Tape};
use crate::lower::log_probabilities;

/// `binary_cross_entropy` takes no logarithm below this.
const LEAST_LOG: f32 = -100.0;
/// Smaller probabilities count as 0, since the slope of their logarithm would overflow.
const TINY: f32 = 1e-30;
const LOG_OF_TINY: f32 = -69.077_55;

/// The log-odds of each value.
pub fn log_odds(tape: &mut Tape, y: Id, form: Form) -> Result<Id> {
    let probability = match form {
        Form::Logits => return Ok(y),
        Form::Probabilities => y,
        Form::LogProbabilities => tape.unary(Func::Exp, y)?,
    };
    let (source, moves) = unmoved(tape, y);
    if let Op::Map(Func::Sigmoid) = tape.nodes[source.0].op {
        let logits = tape.nodes[source.0].args[0];
        return moved(tape, logits, &moves);
    }
    let log = logarithm(tape, y, form)?;
    let log = tape.with_scalar(Func::Max, log, LEAST_LOG)?;
    let rest = tape.scalar_with(Func::Sub, 1.0, probability)?;
    let rest = finite_log(tape, rest)?;
    tape.binary(Func::Sub, log, rest)
}

/// The logarithm of each probability. Other forms stay as they are.
pub fn logarithm(tape: &mut Tape, y: Id, form: Form) -> Result<Id> {
    if form != Form::Probabilities {
        return Ok(y);
    }
    let (source, moves) = unmoved(tape, y);
    let exponent = |x: Id| {
        let node = &tape.nodes[x.0];
        matches!(node.op, Op::Map(Func::Exp)).then(|| node.args[0])
    };
    let node = &tape.nodes[source.0];
    let log = match (&node.op, &node.args[..]) {
        (Op::Rows(RowFunc::Softmax), &[logits]) => {
            let axis = node.shape.len() - 1;
            log_probabilities(tape, logits, axis)?
        }
        (Op::Map(Func::Exp), &[log]) => log,
        (Op::Map(Func::Div), &[powers, total]) if let Some(exponents) = exponent(powers) => {
            let total = tape.unary(Func::Log, total)?;
            tape.binary(Func::Sub, exponents, total)?
        }
        _ => return finite_log(tape, y),
    };
    moved(tape, log, &moves)
}

fn finite_log(tape: &mut Tape, x: Id) -> Result<Id> {
    let raised = tape.with_scalar(Func::Max, x, TINY)?;
    let log = tape.unary(Func::Log, raised)?;
    let is_zero = tape.with_scalar(Func::Less, x, TINY)?;
    let drop = tape.scale(is_zero, LEAST_LOG - LOG_OF_TINY)?;
    tape.binary(Func::Add, log, drop)
}

/// The tensor whose values `x` only rearranges or picks, and the nodes that do so, the last first.
pub fn unmoved(tape: &Tape, mut x: Id) -> (Id, Vec<Id>) {
    let mut moves = Vec::new();
    while let Op::Reshape | Op::Permute(_) | Op::Broadcast | Op::Slice { .. } | Op::Take =
        tape.nodes[x.0].op
    {
        moves.push(x);
        x = tape.nodes[x.0].args[0];
    }
    (x, moves)
}

/// Does to `x` what those nodes did to a tensor of its shape.
fn moved(tape: &mut Tape, mut x: Id, moves: &[Id]) -> Result<Id> {
    for id in moves.iter().rev() {
        let node = &tape.nodes[id.0];
        let (op, args, shape) =
            (node.op.clone(), [&[x], &node.args[1..]].concat(), tape.shape(*id));
        x = tape.push(op, &args, shape)?;
    }
    Ok(x)
}
