//! Operators that join, split and pad tensors.

use super::index::pick;
use super::shape::with_shape;
use super::{Node, Outputs, Table, Value};
use crate::error::{Result, ensure, invalid};
use crate::limits;
use crate::onnx::tensor::{Data, Known};

pub const OPERATORS: Table = &[
    ("Concat", concat),
    ("Pad", pad),
    ("SequenceAt", sequence_at),
    ("Split", split),
    ("SplitToSequence", split_to_sequence),
];

/// The most parts into which a tensor is split.
const MOST_PARTS: usize = 1 << 12;

fn concat(node: &mut Node) -> Result<Outputs> {
    let axis = node.axis(0)?;
    node.match_batches(Some(axis))?;
    let (mut shape, is_float) = (node.shape(0)?, node.value(0)?.is_float());
    let (mut total, mut filled) = (0usize, Vec::new());
    for input in 0..node.inputs.len() {
        let own = node.shape(input)?;
        shape[axis] = own.get(axis).copied().unwrap_or(0);
        ensure!(own == shape, "shapes {shape:?} and {own:?} cannot be joined on axis {axis}");
        ensure!(node.value(input)?.is_float() == is_float, "the inputs differ in element type");
        total = total.saturating_add(shape[axis]);
        filled.extend((!own.contains(&0)).then_some(input));
    }
    shape[axis] = total;
    limits::values(&shape)?;

    // Lists of known integers are joined exactly: they hold shapes and bounds.
    let list = |&input: &usize| match node.value(input) {
        Ok(Value::Known(Known { data: Data::Ints(values), .. })) if axis == 0 => Some(values),
        _ => None,
    };
    if let Some(lists) = filled.iter().map(list).collect::<Option<Vec<_>>>() {
        node.spend(&shape)?;
        let known = if is_float {
            Known::floats(shape, Vec::new())
        } else {
            Known::ints(shape, lists.concat())
        };
        return Ok(known.into());
    }
    let parts = filled.iter().map(|&input| node.any(input)).collect::<Result<Vec<_>>>()?;
    Ok(Value::of_kind(is_float, node.tape.concat(&parts, axis)?).into())
}

/// Cuts the first input into parts of these lengths.
fn cut(node: &mut Node, axis: usize, lens: &[i64], keep_axis: bool) -> Result<Vec<Value>> {
    let (whole, len) = (node.value(0)?, node.shape(0)?[axis]);
    ensure!(
        lens.iter().all(|part| (0..=len as i64).contains(part))
            && lens.iter().sum::<i64>() == len as i64,
        "the parts do not add up to a length of {len}"
    );
    node.spend(&[lens.len()])?;
    let (mut parts, mut start) = (Vec::new(), 0);
    for &len in lens {
        node.inputs[0] = Some(whole.clone());
        pick(node, axis, &[len as usize], &|entry| start + entry)?;
        start += len as usize;
        let mut shape = node.shape(0)?;
        if !keep_axis {
            shape.remove(axis);
        }
        parts.extend(with_shape(node, shape)?.0);
    }
    Ok(parts)
}

/// `count` parts of `size`, or of what is left of `len`.
fn even_parts(len: usize, size: usize, count: usize) -> Result<Vec<i64>> {
    ensure!(count <= MOST_PARTS, "there are more than {MOST_PARTS} parts");
    Ok((0..count).map(|part| size.min(len.saturating_sub(part * size)) as i64).collect())
}

fn split(node: &mut Node) -> Result<Outputs> {
    let (axis, count) = (node.axis(0)?, node.proto.output.len().max(1));
    let len = node.shape(0)?[axis];
    let lens = match node.has(1) {
        true => node.integers(1, MOST_PARTS)?,
        false => even_parts(len, len.div_ceil(count), count)?,
    };
    Ok(Outputs(cut(node, axis, &lens, true)?))
}

fn split_to_sequence(node: &mut Node) -> Result<Outputs> {
    let axis = node.axis(0)?;
    let len = node.shape(0)?[axis];
    let lens = if !node.has(1) {
        even_parts(len, 1, len)?
    } else if node.shape(1)?.is_empty() {
        let size = (node.number(1)? as usize).clamp(1, len.max(1));
        even_parts(len, size, len.div_ceil(size))?
    } else {
        node.integers(1, MOST_PARTS)?
    };
    let parts = cut(node, axis, &lens, node.has(1) || node.int("keepdims", 1) != 0)?;
    Ok(Value::Sequence(parts.into()).into())
}

fn sequence_at(node: &mut Node) -> Result<Outputs> {
    let Value::Sequence(parts) = node.value(0)? else {
        return Err(invalid!("input 0 is not a sequence"));
    };
    Ok(parts[super::node::axis(node.number(1)? as i64, parts.len())?].clone().into())
}

fn pad(node: &mut Node) -> Result<Outputs> {
    let rank = node.shape(0)?.len();
    let pads = node.integers(1, 2 * limits::RANK)?;
    let axes = if node.has(3) { node.axes(3, rank)? } else { (0..rank).collect() };
    ensure!(pads.len() == 2 * axes.len(), "there are not two pads for each axis");
    let limit = limits::VALUES as i64;
    ensure!(pads.iter().all(|pad| (-limit..limit).contains(pad)), "a pad is past the limit");
    let mode = node.text("mode").unwrap_or(b"constant");
    for (index, &axis) in axes.iter().enumerate() {
        let [before, after] = [pads[index], pads[axes.len() + index]];
        // A negative pad crops.
        let len = node.shape(0)?[axis] as i64 + before.min(0) + after.min(0);
        ensure!(len > 0, "nothing is left of axis {axis}");
        pick(node, axis, &[len as usize], &|entry| entry + (-before).max(0) as usize)?;

        let added = [before, after].map(|pad| pad.max(0) as usize);
        let fold: fn(i64, i64) -> i64 = match mode {
            b"edge" => |at, len| at.clamp(0, len - 1),
            b"wrap" => i64::rem_euclid,
            b"reflect" => |at, len| len - 1 - (at.rem_euclid((2 * len - 2).max(1)) - len + 1).abs(),
            b"constant" => {
                let x = node.any(0)?;
                let value = match node.optional(2)? {
                    Some(value) => node.tape.reshape(value, &[])?,
                    None => node.tape.scalar(0.0)?,
                };
                let padded = node.tape.pad(x, axis, added, value)?;
                node.inputs[0] = Some(node.like(0, padded)?);
                continue;
            }
            _ => return Err(invalid!("mode has an unknown value")),
        };
        let source = |entry: usize| fold(entry as i64 - before.max(0), len) as usize;
        pick(node, axis, &[added[0] + len as usize + added[1]], &source)?;
    }
    Ok(node.value(0)?.into())
}
