//! Operators that choose entries by their indexes.

use super::node::axis;
use super::{Node, Outputs, Table, Value};
use crate::error::{Result, ensure, invalid};
use crate::ir::{Func, Id, Op, around};
use crate::limits;
use crate::onnx::notes;
use crate::onnx::tensor::{Data, Known};

pub const OPERATORS: Table = &[
    ("Gather", gather),
    ("GatherElements", gather_elements),
    ("GatherND", gather_nd),
    ("OneHot", one_hot),
    ("ScatterND", scatter_nd),
    ("Slice", slice),
    ("Trilu", triangle),
];

/// Replaces the first input with the entries of `axis` at `positions`, which are in range and are
/// laid out as `layout`.
pub fn pick(
    node: &mut Node,
    axis: usize,
    layout: &[usize],
    positions: &dyn Fn(usize) -> usize,
) -> Result<()> {
    let (from, count) = (node.shape(0)?, limits::values(layout)?);
    let shape = [&from[..axis], layout, &from[axis + 1..]].concat();
    let [_, len, inner] = around(&from, axis);
    let (value, total) = (node.value(0)?, limits::values(&shape)?);
    let picked = match value {
        _ if total == 0 && value.is_float() => Value::Known(Known::floats(shape, Vec::new())),
        _ if total == 0 => Value::Known(Known::ints(shape, Vec::new())),
        Value::Known(known) if total <= limits::FOLDED_AT_ONCE => {
            node.spend(&shape)?;
            Value::Known(known.pick(shape, &|at| {
                let (outer, entry) = (at / inner / count, at / inner % count);
                (outer * len + positions(entry)) * inner + at % inner
            }))
        }
        _ => {
            let x = node.any(0)?;
            node.spend(&[count / 16])?;
            let first = positions(0);
            let y = if (1..count).all(|entry| positions(entry) == first + entry) {
                node.tape.slice(x, axis, first, count)?
            } else {
                node.spend(&[count])?;
                let indexes = (0..count).map(|entry| positions(entry) as f32).collect();
                let indexes = node.tape.push(Op::Constant(indexes), &[], vec![count])?;
                node.tape.gather(x, axis, indexes)?
            };
            Value::of_kind(value.is_float(), node.tape.reshape(y, &shape)?)
        }
    };
    node.inputs[0] = Some(picked);
    Ok(())
}

/// The second input, as indexes into an axis of length `len`.
fn indexes(node: &mut Node, len: usize) -> Result<Id> {
    let value = node.value(1)?;
    ensure!(!value.is_float(), "the indices are not integers");
    if let Value::Known(known) = &value {
        check_range(node, known, &[len])?;
    }
    let indexes = node.any(1)?;
    node.notes.lookups.push((indexes, len));
    Ok(indexes)
}

/// The values of `known`, each of which must be an index into the next of `lens`, round and round.
fn check_range(node: &mut Node, known: &Known, lens: &[usize]) -> Result<Vec<usize>> {
    let Data::Ints(entries) = &known.data else {
        return Err(invalid!("the indices are not integers"));
    };
    node.spend(&known.shape)?;
    let resolve = |(&at, &len): (&i64, &usize)| {
        let len = len as i64;
        ensure!((-len..len).contains(&at), "index {at} is out of range for a length of {len}");
        Ok(at.rem_euclid(len) as usize)
    };
    entries.iter().zip(lens.iter().cycle()).map(resolve).collect()
}

fn gather(node: &mut Node) -> Result<Outputs> {
    let (shape, axis) = (node.shape(0)?, node.axis(0)?);
    let padding = notes::get(node.proto, notes::PADDING).and_then(|row| row.parse::<u32>().ok());
    if let (Value::Known(known), None) = (node.value(1)?, padding) {
        let entries = check_range(node, &known, &[shape[axis]])?;
        pick(node, axis, &known.shape, &|entry| entries[entry])?;
        return Ok(node.value(0)?.into());
    }
    let (x, indexes) = (node.any(0)?, indexes(node, shape[axis])?);
    let tape = &mut *node.tape;
    let mut y = tape.gather(x, axis, indexes)?;
    if let (Some(padding), Some(_)) = (padding, node.mode.training) {
        // An embedding's padding row is read like any other, but gets no gradient.
        let is_padding = tape.with_scalar(Func::Equal, indexes, padding as f32)?;
        let lined_up = [tape.shape(indexes), vec![1; shape.len() - axis - 1]].concat();
        let (is_padding, fixed) = (tape.reshape(is_padding, &lined_up)?, tape.detach(y)?);
        y = tape.select(is_padding, fixed, y)?;
    }
    Ok(node.like(0, y)?.into())
}

fn gather_elements(node: &mut Node) -> Result<Outputs> {
    let (shape, result, axis) = (node.shape(0)?, node.shape(1)?, node.axis(0)?);
    ensure!(shape.len() == result.len(), "the indices have another number of axes than the data");
    let (mut x, indexes) = (node.any(0)?, indexes(node, shape[axis])?);
    for other in (0..shape.len()).filter(|&other| other != axis) {
        x = node.tape.slice(x, other, 0, result[other])?;
    }
    let indexes = node.tape.reshape(indexes, &around(&result, axis))?;
    let y = node.tape.take(x, axis, indexes)?;
    let y = node.tape.reshape(y, &result)?;
    Ok(node.like(0, y)?.into())
}

/// The shape of the second input without its last axis, and the lengths of the axes of the first,
/// from `first` on, that the last axis indexes.
fn tuples(node: &Node, first: usize) -> Result<(Vec<usize>, Vec<usize>)> {
    let (shape, mut layout) = (node.shape(0)?, node.shape(1)?);
    let depth = layout.pop().unwrap_or(0);
    let lens = shape.get(first..first + depth).filter(|lens| !lens.is_empty());
    let lens = lens.filter(|_| layout.get(..first) == Some(&shape[..first]));
    Ok((layout, lens.ok_or_else(|| invalid!("the indices do not fit shape {shape:?}"))?.to_vec()))
}

fn gather_nd(node: &mut Node) -> Result<Outputs> {
    let (shape, first) = (node.shape(0)?, axis(node.int("batch_dims", 0), node.shape(0)?.len())?);
    let (layout, lens) = tuples(node, first)?;
    if let Value::Known(known) = node.value(1)? {
        check_range(node, &known, &lens)?;
    }
    let (x, tuples) = (node.any(0)?, node.any(1)?);
    let tape = &mut *node.tape;
    let mut flat = tape.scalar(0.0)?;
    for (place, &len) in lens.iter().enumerate() {
        let index = tape.slice(tuples, layout.len(), place, 1)?;
        node.notes.lookups.push((index, len));
        // Looking an index up among 0, 1, 2… resolves a negative one, and makes a bad one NaN.
        let all = tape.iota(len, 0, 1)?;
        let index = tape.gather(all, 0, index)?;
        flat = tape.scale(flat, len as f32)?;
        flat = tape.binary(Func::Add, flat, index)?;
    }
    let rest = &shape[first + lens.len()..];
    let [outer, len, inner] = [&shape[..first], &lens, rest].map(|axes| axes.iter().product());
    let count = tape.len(flat) / outer;
    let flat = tape.reshape(flat, &[outer, count, 1])?;
    let flat = tape.broadcast(flat, &[outer, count, inner])?;
    let table = tape.reshape(x, &[outer, len, inner])?;
    let y = tape.take(table, 1, flat)?;
    let y = tape.reshape(y, &[&layout, rest].concat())?;
    Ok(node.like(0, y)?.into())
}

/// Assigning to a slice gives it. The updates go after the data, and the result picks from both.
fn scatter_nd(node: &mut Node) -> Result<Outputs> {
    if node.text("reduction").is_some_and(|reduction| reduction != b"none") {
        return Err(node.unsupported("with a reduction"));
    }
    let (shape, (layout, lens)) = (node.shape(0)?, tuples(node, 0)?);
    let entries = check_range(node, &node.known(1)?, &lens)?;
    let rest = &shape[lens.len()..];
    ensure!(node.shape(2)? == [&layout, rest].concat(), "the updates do not fit the indices");
    let [len, count, inner] = [&lens, &layout, rest].map(|axes| axes.iter().product());
    node.spend(&[len])?;
    let mut sources = Vec::from_iter(0..len);
    for (update, tuple) in entries.chunks(lens.len()).enumerate() {
        sources[tuple.iter().zip(&lens).fold(0, |flat, (at, len)| flat * len + at)] = len + update;
    }
    let (x, updates) = (node.any(0)?, node.any(2)?);
    let parts =
        [node.tape.reshape(x, &[len, inner])?, node.tape.reshape(updates, &[count, inner])?];
    let both = node.tape.concat(&parts, 0)?;
    node.inputs[0] = Some(node.like(0, both)?);
    pick(node, 0, &[len], &|entry| sources[entry])?;
    super::shape::with_shape(node, shape)
}

fn slice(node: &mut Node) -> Result<Outputs> {
    let (starts, ends) = (node.list(1)?, node.list(2)?);
    let count = starts.len();
    let axes = if node.has(3) { node.list(3)? } else { (0..count as i64).collect() };
    let steps = if node.has(4) { node.list(4)? } else { vec![1; count] };
    ensure!([ends.len(), axes.len(), steps.len()] == [count; 3], "the bounds differ in length");
    for index in 0..count {
        let shape = node.shape(0)?;
        let axis = axis(axes[index], shape.len())?;
        let len = shape[axis] as i64;
        let step = steps[index].clamp(-len - 1, len + 1);
        ensure!(step != 0, "a step is 0");
        let shift = i64::from(step < 0);
        let bound = |at: i64| if at < 0 { at + len } else { at }.clamp(-shift, len - shift);
        let (start, end) = (bound(starts[index]), bound(ends[index]));
        let taken = ((end - start + step - step.signum()) / step).max(0) as usize;
        pick(node, axis, &[taken], &|entry| (start + entry as i64 * step) as usize)?;
    }
    Ok(node.value(0)?.into())
}

/// A negative index counts from the end, and one that is out of range marks nothing.
fn one_hot(node: &mut Node) -> Result<Outputs> {
    let (indexes, mut shape, values) = (node.any(0)?, node.shape(0)?, node.any(2)?);
    let (depth, axis) = (node.number(1)? as usize, axis(node.int("axis", -1), shape.len() + 1)?);
    ensure!(depth > 0 && node.shape(2)? == [2], "it needs a depth above 0, and two values");
    shape.insert(axis, 1);
    let tape = &mut *node.tape;
    let indexes = tape.reshape(indexes, &shape)?;
    let places = tape.iota(depth, axis, shape.len())?;
    let from_end = tape.with_scalar(Func::Sub, places, depth as f32)?;
    let forwards = tape.binary(Func::Equal, indexes, places)?;
    let backwards = tape.binary(Func::Equal, indexes, from_end)?;
    let is_marked = tape.binary(Func::Max, forwards, backwards)?;
    let (off, on) = (tape.slice(values, 0, 0, 1)?, tape.slice(values, 0, 1, 1)?);
    let chosen = tape.select(is_marked, on, off)?;
    Ok(node.like(2, chosen)?.into())
}

fn triangle(node: &mut Node) -> Result<Outputs> {
    let (x, shape) = (node.any(0)?, node.shape(0)?);
    let [.., height, width] = shape[..] else { return Err(invalid!("the input is not a matrix")) };
    let diagonal = if node.has(1) { node.number(1)? as f32 } else { 0.0 };
    let is_upper = node.int("upper", 1) != 0;
    let tape = &mut *node.tape;
    let (rows, columns) = (tape.iota(height, 0, 2)?, tape.iota(width, 1, 2)?);
    let edge = tape.with_scalar(Func::Add, rows, diagonal)?;
    let (low, high) = if is_upper { (edge, columns) } else { (columns, edge) };
    let kept = tape.binary(Func::AtMost, low, high)?;
    let y = tape.binary(Func::Gate, x, kept)?;
    Ok(node.like(0, y)?.into())
}
