//! Operators that rearrange a tensor without computing anything.

use super::node::axis;
use super::{Node, Outputs, Table, Value};
use crate::error::{Result, ensure};
use crate::ir::{self, Id, Tape};
use crate::limits;
use crate::onnx::notes;
use crate::onnx::tensor::Known;

pub const OPERATORS: Table = &[
    ("Expand", expand),
    ("Flatten", flatten),
    ("Identity", identity),
    ("Reshape", reshape),
    ("Squeeze", squeeze),
    ("Tile", tile),
    ("Transpose", transpose),
    ("Unsqueeze", unsqueeze),
];

/// Applies `change` to the first input, and keeps its element type.
fn rearrange(node: &mut Node, change: &dyn Fn(&mut Tape, Id) -> Result<Id>) -> Result<Outputs> {
    let x = node.any(0)?;
    let changed = change(node.tape, x)?;
    Ok(node.like(0, changed)?.into())
}

fn identity(node: &mut Node) -> Result<Outputs> {
    match node.value(0)? {
        Value::Float(x) if notes::get(node.proto, notes::DETACH).is_some() => {
            Ok(node.tape.detach(x)?.into())
        }
        value => Ok(value.into()),
    }
}

pub fn with_shape(node: &mut Node, shape: Vec<usize>) -> Result<Outputs> {
    let Value::Known(known) = node.value(0)? else {
        return rearrange(node, &|tape, id| tape.reshape(id, &shape));
    };
    let old = &known.shape;
    ensure!(
        limits::values(&shape)? == known.len(),
        "shape {old:?} cannot be reshaped to {shape:?}"
    );
    Ok(Known { shape, ..known }.into())
}

fn reshape(node: &mut Node) -> Result<Outputs> {
    let allow_zero = node.int("allowzero", 0) != 0;
    let output = node.adapt(node.list(1)?, &|input, target| resolve(input, target, allow_zero))?;
    with_shape(node, output)
}

/// Fills in a target's 0, which copies the input's length, and its -1, which takes what is left.
fn resolve(input: &[usize], target: &[i64], allow_zero: bool) -> Result<Vec<usize>> {
    let mut dims = target.to_vec();
    for (len, &old) in dims.iter_mut().zip(input) {
        if *len == 0 && !allow_zero {
            *len = old as i64;
        }
    }
    let free = dims.iter().position(|&len| len == -1);
    if let Some(free) = free {
        dims[free] = 1;
    }
    let mut shape = limits::shape(&dims)?;
    if let Some(free) = free {
        shape[free] = limits::values(input)? / limits::values(&shape)?.max(1);
    }
    Ok(shape)
}

fn flatten(node: &mut Node) -> Result<Outputs> {
    let shape = node.shape(0)?;
    let (number, rank) = (node.int("axis", 1), shape.len());
    let split = if number == rank as i64 { rank } else { axis(number, rank)? };
    let (outer, inner) = shape.split_at(split);
    with_shape(node, vec![outer.iter().product(), inner.iter().product()])
}

fn squeeze(node: &mut Node) -> Result<Outputs> {
    let shape = node.shape(0)?;
    let axes = node.axes(1, shape.len())?;
    ensure!(axes.iter().all(|&axis| shape[axis] == 1), "{shape:?} is not 1 on axes {axes:?}");
    let stays = |&axis: &usize| if node.has(1) { !axes.contains(&axis) } else { shape[axis] != 1 };
    let squeezed = (0..shape.len()).filter(stays).map(|axis| shape[axis]).collect();
    with_shape(node, squeezed)
}

fn unsqueeze(node: &mut Node) -> Result<Outputs> {
    let old = node.shape(0)?;
    let rank = old.len() + node.list(1)?.len();
    let axes = node.axes(1, rank)?;
    let mut shape = vec![1; rank];
    for (axis, len) in (0..rank).filter(|axis| !axes.contains(axis)).zip(old) {
        shape[axis] = len;
    }
    with_shape(node, shape)
}

fn transpose(node: &mut Node) -> Result<Outputs> {
    let rank = node.shape(0)?.len();
    let order: Vec<usize> = match node.ints("perm") {
        Some(order) => order.iter().map(|&number| axis(number, rank)).collect::<Result<_>>()?,
        None => (0..rank).rev().collect(),
    };
    rearrange(node, &|tape, id| tape.permute(id, &order))
}

fn expand(node: &mut Node) -> Result<Outputs> {
    // A recurrent layer's zeros have the baked batch size, and are expanded to the real one.
    let filler = node.mode.baked.and(node.filler(&node.value(0)?));
    let resolve = |input: &[usize], target: &[i64]| {
        let target = limits::shape(target)?;
        ir::broadcast(input, &target).or_else(|error| filler.map(|_| target).ok_or(error))
    };
    let shape = node.adapt(node.list(1)?, &resolve)?;
    match filler {
        Some(filler) if ir::broadcast(&node.shape(0)?, &shape).ok().as_ref() != Some(&shape) => {
            rearrange(node, &|tape, _| tape.filled(filler, &shape))
        }
        _ => broadcast(node, shape),
    }
}

/// Repeats the first input. Only a short list is written out: on the tape it takes no memory.
pub fn broadcast(node: &mut Node, shape: Vec<usize>) -> Result<Outputs> {
    match node.value(0)? {
        Value::Known(known) if limits::values(&shape)? <= limits::RANK => {
            ensure!(ir::broadcast(&known.shape, &shape)? == shape, "the shapes do not broadcast");
            Ok(known.broadcast(&shape).into())
        }
        _ => rearrange(node, &|tape, id| tape.broadcast(id, &shape)),
    }
}

fn tile(node: &mut Node) -> Result<Outputs> {
    let repeats = limits::shape(&node.list(1)?)?;
    ensure!(repeats.len() == node.shape(0)?.len(), "there is not one count for each axis");
    rearrange(node, &|tape, mut x| {
        for (axis, &count) in repeats.iter().enumerate().filter(|&(_, &count)| count != 1) {
            let mut shape = tape.shape(x);
            let [outer, len, inner] = ir::around(&shape, axis);
            x = tape.reshape(x, &[outer, 1, len, inner])?;
            x = tape.broadcast(x, &[outer, count, len, inner])?;
            shape[axis] *= count;
            x = tape.reshape(x, &shape)?;
        }
        Ok(x)
    })
}
