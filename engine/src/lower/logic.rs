//! Comparisons, logic and choice. A boolean is 0 or 1.

use super::{Node, Outputs, Table, Value};
use crate::error::Result;
use crate::ir::{self, Bounds, Func, Id, IntFunc, Tape};
use crate::limits;
use crate::onnx::notes;

pub const OPERATORS: Table = &[
    ("And", both),
    ("Equal", |node| test(node, |tape, a, b| tape.binary(Func::Equal, a, b))),
    ("Greater", |node| test(node, |tape, a, b| tape.binary(Func::Less, b, a))),
    ("GreaterOrEqual", |node| test(node, |tape, a, b| tape.binary(Func::AtMost, b, a))),
    ("IsInf", is_infinite),
    ("IsNaN", |node| test(node, |tape, a, _| differ(tape, a, a))),
    ("Less", |node| test(node, |tape, a, b| tape.binary(Func::Less, a, b))),
    ("LessOrEqual", |node| test(node, |tape, a, b| tape.binary(Func::AtMost, a, b))),
    ("Not", |node| test(node, |tape, a, _| tape.not(a))),
    ("Or", |node| test(node, |tape, a, b| tape.binary(Func::Max, a, b))),
    ("Where", choose),
    ("Xor", |node| test(node, differ)),
];

fn test(node: &mut Node, apply: fn(&mut Tape, Id, Id) -> Result<Id>) -> Result<Outputs> {
    let a = node.any(0)?;
    let b = node.optional(1)?.unwrap_or(a);
    let (a, b) = node.tape.comparable(a, b)?;
    let y = apply(node.tape, a, b)?;
    Ok(boolean(node.tape, y))
}

/// A product, because the TorchScript exporter takes a running sum of booleans for booleans, and
/// so writes `mask.cumsum(1) * mask` as `And`.
fn both(node: &mut Node) -> Result<Outputs> {
    let (a, b) = (node.any(0)?, node.any(1)?);
    // Wider bounds say only that nothing is known of a tensor.
    let is_count = |x: Id| (2.0..limits::WHOLE as f64).contains(&node.tape.bounds(x).1);
    if is_count(a) || is_count(b) {
        node.notes.released_fault =
            Some("miscounts the positions that the model takes from a mask");
    }
    Ok(Value::Whole(node.tape.exact(IntFunc::Mul, a, b)?).into())
}

fn boolean(tape: &mut Tape, x: Id) -> Outputs {
    Value::Whole(tape.within(x, Bounds::BOOLEAN)).into()
}

fn differ(tape: &mut Tape, a: Id, b: Id) -> Result<Id> {
    let equal = tape.binary(Func::Equal, a, b)?;
    tape.not(equal)
}

fn is_infinite(node: &mut Node) -> Result<Outputs> {
    let x = node.tensor(0)?;
    let [below, above] =
        ["detect_negative", "detect_positive"].map(|name| node.int(name, 1) as f32);
    let tape = &mut *node.tape;
    let (low, high) =
        (tape.with_scalar(Func::Less, x, f32::MIN)?, tape.scalar_with(Func::Less, f32::MAX, x)?);
    let (low, high) = (tape.scale(low, below)?, tape.scale(high, above)?);
    let either = tape.binary(Func::Add, low, high)?;
    Ok(boolean(tape, either))
}

fn choose(node: &mut Node) -> Result<Outputs> {
    if node.is_marked(notes::MASKED) {
        return Ok(node.value(2)?.into());
    }
    let (condition, then, otherwise) = (node.any(0)?, node.any(1)?, node.any(2)?);
    let shape = ir::broadcast(&node.shape(1)?, &node.shape(2)?)?;
    let shape = ir::broadcast(&node.shape(0)?, &shape)?;
    // Masking with zeros, as attention does, needs only one of the three passes.
    let chosen = match (node.uniform(&node.value(1)?), node.uniform(&node.value(2)?)) {
        (Some(0.0), _) => node.tape.binary(Func::Unless, otherwise, condition)?,
        (_, Some(0.0)) => node.tape.binary(Func::Gate, then, condition)?,
        _ => node.tape.select(condition, then, otherwise)?,
    };
    let chosen = node.tape.broadcast(chosen, &shape)?;
    Ok(node.like(1, chosen)?.into())
}
