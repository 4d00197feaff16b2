//! Constants, casts, and the arithmetic on shapes that exporters emit, folded at planning.

use super::node::axis;
use super::{Node, Outputs, Table, Value};
use crate::error::{Result, ensure, invalid};
use crate::onnx::proto;
use crate::onnx::tensor::{Data, Known};
use crate::{ir, limits};

pub const OPERATORS: Table =
    &[("Cast", cast), ("CastLike", cast_like), ("Constant", constant), ("Shape", shape)];

/// These have no lowering for a tensor that depends on the data or the parameters.
pub const FOLDED_ONLY: Table = &[
    ("Concat", concat),
    ("ConstantOfShape", constant_of_shape),
    ("Equal", equal),
    ("Gather", gather),
    ("Slice", slice),
    ("Where", choose),
];

pub fn not_folded(operator: &str) -> String {
    format!("{operator} (other than on shapes and constants)")
}

fn constant(node: &mut Node) -> Result<Outputs> {
    let [attribute] = &node.proto.attribute[..] else {
        return Err(invalid!("there must be exactly one value"));
    };
    let known = match (attribute.name.as_str(), &attribute.t) {
        ("value", Some(tensor)) => Known::read(tensor)?,
        ("value_float", _) => Known::floats(Vec::new(), vec![attribute.f()]),
        ("value_int", _) => Known::ints(Vec::new(), vec![attribute.i()]),
        ("value_floats", _) => {
            Known::floats(vec![attribute.floats.len()], attribute.floats.clone())
        }
        ("value_ints", _) => Known::ints(vec![attribute.ints.len()], attribute.ints.clone()),
        (other, _) => return Err(node.unsupported(other)),
    };
    limits::values(&known.shape)?;
    Ok(known.into())
}

fn constant_of_shape(node: &mut Node) -> Result<Outputs> {
    let shape = limits::shape(&node.list(0)?)?;
    let value = match node.attribute("value").and_then(|attribute| attribute.t.as_ref()) {
        Some(tensor) => Known::read(tensor)?,
        None => Known::floats(Vec::new(), vec![0.0]),
    };
    ensure!(value.len() == 1, "the value is not a single number");
    node.spend(&shape)?;
    Ok(value.pick(shape, &|_| 0).into())
}

fn shape(node: &mut Node) -> Result<Outputs> {
    let shape = node.shape(0)?;
    let rank = shape.len() as i64;
    let bound = |at: i64| if at < 0 { at + rank } else { at }.clamp(0, rank) as usize;
    let range = bound(node.int("start", 0))..bound(node.int("end", rank));
    let dims: Vec<i64> = range.map(|axis| shape[axis] as i64).collect();
    Ok(Known::ints(vec![dims.len()], dims).into())
}

fn cast(node: &mut Node) -> Result<Outputs> {
    let to = node.int("to", 0);
    convert(node, i32::try_from(to).unwrap_or(0))
}

fn cast_like(node: &mut Node) -> Result<Outputs> {
    match node.value(1)? {
        Value::Float(_) | Value::Known(Known { data: Data::Floats(_), .. }) => {
            convert(node, proto::FLOAT)
        }
        _ => convert(node, proto::INT64),
    }
}

fn convert(node: &mut Node, to: i32) -> Result<Outputs> {
    let known = match (node.value(0)?, to) {
        (Value::Known(known), _) => known,
        (Value::Float(id) | Value::Whole(id), proto::FLOAT) => return Ok(id.into()),
        (whole @ Value::Whole(_), proto::INT32 | proto::INT64) => return Ok(whole.into()),
        _ => return Err(node.unsupported("of a computed tensor, other than to float32")),
    };
    let data = match (&known.data, to) {
        (Data::Floats(_), proto::FLOAT | proto::DOUBLE)
        | (Data::Ints(_), proto::INT32 | proto::INT64) => return Ok(known.into()),
        (data, _) => {
            node.spend(&known.shape)?;
            data
        }
    };
    let data = match (data, to) {
        (Data::Ints(values), proto::FLOAT | proto::DOUBLE) => {
            Data::Floats(values.iter().map(|&value| value as f32).collect())
        }
        (Data::Floats(values), proto::INT32 | proto::INT64) => {
            Data::Ints(values.iter().map(|&value| value as i64).collect())
        }
        (Data::Ints(values), proto::BOOL) => {
            Data::Ints(values.iter().map(|&value| i64::from(value != 0)).collect())
        }
        _ => return Err(node.unsupported(&format!("to ONNX element type {to}"))),
    };
    Ok(Known { shape: known.shape, data }.into())
}

/// Takes the entries of `axis` at `positions`, which are laid out as `layout`.
fn take(
    node: &mut Node,
    from: &Known,
    axis: usize,
    layout: &[usize],
    positions: &dyn Fn(usize) -> usize,
) -> Result<Known> {
    let shape = [&from.shape[..axis], layout, &from.shape[axis + 1..]].concat();
    node.spend(&shape)?;
    let inner: usize = from.shape[axis + 1..].iter().product();
    let count: usize = layout.iter().product();
    Ok(from.pick(shape, &|at| {
        let (outer, entry) = (at / inner / count, at / inner % count);
        (outer * from.shape[axis] + positions(entry)) * inner + at % inner
    }))
}

fn gather(node: &mut Node) -> Result<Outputs> {
    let (from, indices) = (node.known(0)?, node.known(1)?);
    let axis = axis(node.int("axis", 0), from.shape.len())?;
    let len = from.shape[axis] as i64;
    let Data::Ints(entries) = &indices.data else {
        return Err(invalid!("the indices are not integers"));
    };
    node.spend(&indices.shape)?;
    ensure!(entries.iter().all(|at| (-len..len).contains(at)), "an index is out of range");
    let position = |entry: usize| entries[entry].rem_euclid(len) as usize;
    Ok(take(node, &from, axis, &indices.shape, &position)?.into())
}

fn slice(node: &mut Node) -> Result<Outputs> {
    let mut known = node.known(0)?;
    let (starts, ends) = (node.list(1)?, node.list(2)?);
    let count = starts.len();
    let axes = if node.has(3) { node.list(3)? } else { (0..count as i64).collect() };
    let steps = if node.has(4) { node.list(4)? } else { vec![1; count] };
    ensure!([ends.len(), axes.len(), steps.len()] == [count; 3], "the bounds differ in length");
    for index in 0..count {
        let axis = axis(axes[index], known.shape.len())?;
        let len = known.shape[axis] as i64;
        let step = steps[index].clamp(-len - 1, len + 1);
        ensure!(step != 0, "a step is 0");
        let shift = i64::from(step < 0);
        let bound = |at: i64| if at < 0 { at + len } else { at }.clamp(-shift, len - shift);
        let (start, end) = (bound(starts[index]), bound(ends[index]));
        let taken = ((end - start + step - step.signum()) / step).max(0) as usize;
        known =
            take(node, &known, axis, &[taken], &|entry| (start + entry as i64 * step) as usize)?;
    }
    Ok(known.into())
}

fn concat(node: &mut Node) -> Result<Outputs> {
    let mut shape = node.shape(0)?;
    let axis = axis(node.int("axis", 0), shape.len())?;
    let parts: Vec<Known> =
        (0..node.inputs.len()).map(|at| node.known(at)).collect::<Result<_>>()?;
    let mut total = 0usize;
    for part in &parts {
        shape[axis] = part.shape.get(axis).copied().unwrap_or(0);
        ensure!(part.shape == shape, "the inputs differ in shape");
        total = total.saturating_add(shape[axis]);
    }
    shape[axis] = total;
    node.spend(&shape)?;

    let blocks: usize = if shape.contains(&0) { 0 } else { shape[..axis].iter().product() };
    let parts: Vec<&Known> = parts.iter().filter(|part| part.len() > 0).collect();
    let (mut floats, mut ints) = (Vec::new(), Vec::new());
    for block in 0..blocks {
        for part in &parts {
            let len = part.len() / blocks;
            match &part.data {
                Data::Floats(values) => floats.extend_from_slice(&values[block * len..][..len]),
                Data::Ints(values) => ints.extend_from_slice(&values[block * len..][..len]),
            }
        }
    }
    ensure!(floats.is_empty() || ints.is_empty(), "the inputs differ in element type");
    Ok(if floats.is_empty() { Known::ints(shape, ints) } else { Known::floats(shape, floats) }
        .into())
}

/// The first `N` inputs, broadcast to one shape, and that shape.
pub fn aligned<const N: usize>(node: &mut Node) -> Result<([Data; N], Vec<usize>)> {
    let inputs: Vec<Known> = (0..N).map(|input| node.known(input)).collect::<Result<_>>()?;
    let shape = inputs.iter().try_fold(Vec::new(), |all, one| ir::broadcast(&all, &one.shape))?;
    node.spend(&shape)?;
    Ok((std::array::from_fn(|input| inputs[input].broadcast(&shape).data), shape))
}

fn equal(node: &mut Node) -> Result<Outputs> {
    let ([Data::Ints(a), Data::Ints(b)], shape) = aligned(node)? else {
        return Err(node.unsupported("on floats"));
    };
    Ok(Known::ints(shape, a.iter().zip(&*b).map(|(a, b)| i64::from(a == b)).collect()).into())
}

fn choose(node: &mut Node) -> Result<Outputs> {
    let ([Data::Ints(test), Data::Ints(a), Data::Ints(b)], shape) = aligned(node)? else {
        return Err(node.unsupported("on floats"));
    };
    let chosen = (0..test.len()).map(|at| if test[at] != 0 { a[at] } else { b[at] });
    Ok(Known::ints(shape, chosen.collect()).into())
}
