//! The `Attention` operator of opset 23.

use super::linear::multiply;
use super::{Node, Outputs, Table, Value};
use crate::error::{Result, ensure, invalid};
use crate::ir::{Func, Id, RowFunc, Tape};

pub const OPERATORS: Table = &[("Attention", attention)];

/// An input as `[batch, heads, tokens, width]`, after the earlier tokens in input `past`.
fn by_heads(node: &mut Node, input: usize, heads: &str, past: Option<usize>) -> Result<Id> {
    let mut x = node.tensor(input)?;
    match node.shape(input)?[..] {
        [_, _, _, _] => {}
        [batch, tokens, width] => {
            let heads = usize::try_from(node.int(heads, 0)).unwrap_or(0).max(1);
            x = node.tape.reshape(x, &[batch, tokens, heads, width / heads])?;
            x = node.tape.swap(x, 1, 2)?;
        }
        _ => return Err(invalid!("input {input} must have three or four axes")),
    }
    let Some(past) = past.filter(|&past| node.has(past)) else { return Ok(x) };
    ensure!(node.shape(past)?.len() == 4, "input {past} must have four axes");
    let past = node.tensor(past)?;
    node.tape.concat(&[past, x], 2)
}

/// Gives each head of keys or values to a run of the queries' heads.
fn repeat_heads(tape: &mut Tape, x: Id, heads: usize) -> Result<Id> {
    let shape = tape.shape(x);
    let x = tape.reshape(x, &[shape[0], shape[1], 1, shape[2], shape[3]])?;
    let x = tape.broadcast(x, &[shape[0], shape[1], heads / shape[1], shape[2], shape[3]])?;
    tape.reshape(x, &[shape[0], heads, shape[2], shape[3]])
}

/// Adds minus infinity to the scores that are not `allowed`.
fn forbid(tape: &mut Tape, scores: Id, allowed: Id) -> Result<Id> {
    let bias = tape.scalar_with(Func::Unless, f32::NEG_INFINITY, allowed)?;
    tape.binary(Func::Add, scores, bias)
}

fn mask(node: &mut Node, mut scores: Id, earlier: usize) -> Result<Id> {
    let shape = node.tape.shape(scores);
    if let Some(mask) = node.optional(3)? {
        let mask = node.tape.broadcast(mask, &shape)?;
        scores = match node.value(3)?.is_float() {
            true => node.tape.binary(Func::Add, scores, mask)?,
            false => forbid(node.tape, scores, mask)?,
        };
    }
    if node.int("is_causal", 0) != 0 {
        let tape = &mut *node.tape;
        let (queries, keys) = (tape.iota(shape[2], 0, 2)?, tape.iota(shape[3], 1, 2)?);
        let queries = tape.with_scalar(Func::Add, queries, earlier as f32)?;
        let allowed = tape.binary(Func::AtMost, keys, queries)?;
        scores = forbid(tape, scores, allowed)?;
    }
    Ok(scores)
}

fn attention(node: &mut Node) -> Result<Outputs> {
    let queries = by_heads(node, 0, "q_num_heads", None)?;
    let keys = by_heads(node, 1, "kv_num_heads", Some(4))?;
    let values = by_heads(node, 2, "kv_num_heads", Some(5))?;
    let shape = node.tape.shape(queries);
    let earlier = if node.has(4) { node.shape(4)?[2] } else { 0 };
    let (scale, cap) =
        (node.float("scale", 1.0 / (shape[3] as f32).sqrt()), node.float("softcap", 0.0));

    let tape = &mut *node.tape;
    let repeated = repeat_heads(tape, keys, shape[1])?;
    let (scaled, turned) = (tape.scale(queries, scale)?, tape.swap(repeated, 2, 3)?);
    let products = multiply(tape, scaled, turned)?;
    let mut capped = products;
    if cap > 0.0 {
        capped = tape.scale(capped, 1.0 / cap)?;
        capped = tape.unary(Func::Tanh, capped)?;
        capped = tape.scale(capped, cap)?;
    }
    let masked = mask(node, capped, earlier)?;
    // As in PyTorch, a query that may see no key gives zeros.
    let shares = node.tape.softmax(RowFunc::MaskedSoftmax, masked, 3)?;
    let repeated = repeat_heads(node.tape, values, shape[1])?;
    let mut y = multiply(node.tape, shares, repeated)?;
    if let [batch, tokens, _] = node.shape(0)?[..] {
        y = node.tape.swap(y, 1, 2)?;
        y = node.tape.reshape(y, &[batch, tokens, node.tape.len(y) / batch / tokens])?;
    }
    let stage = node.int("qk_matmul_output_mode", 0).clamp(0, 3) as usize;
    let outputs = [y, keys, values, [products, capped, masked, shares][stage]];
    Ok(Outputs(outputs.map(Value::Float).into()))
}
