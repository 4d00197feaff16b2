//! Constants, casts, and the arithmetic on shapes that exporters emit, folded at planning.

use covey_kernels::integers::truncate;

use super::{Node, Outputs, Table, Value};
use crate::error::{Result, ensure, invalid};
use crate::ir::{Bounds, Func};
use crate::limits;
use crate::onnx::proto;
use crate::onnx::tensor::{Data, Known};

pub const OPERATORS: Table = &[
    ("Cast", cast),
    ("CastLike", cast_like),
    ("Constant", constant),
    ("ConstantOfShape", constant_of_shape),
    ("EyeLike", eye_like),
    ("Range", range),
    ("Shape", shape),
    ("Size", |node| {
        Ok(Known::ints(Vec::new(), vec![limits::values(&node.shape(0)?)? as i64]).into())
    }),
];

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
    node.inputs = vec![Some(Value::Known(Known { shape: Vec::new(), ..value }))];
    super::shape::broadcast(node, shape)
}

fn eye_like(node: &mut Node) -> Result<Outputs> {
    let [height, width] = node.shape(0)?[..] else {
        return Err(invalid!("the input is not a matrix"));
    };
    let (rows, columns) = (node.tape.iota(height, 0, 2)?, node.tape.iota(width, 1, 2)?);
    let diagonal = node.tape.with_scalar(Func::Add, rows, node.int("k", 0) as f32)?;
    let eye = node.tape.binary(Func::Equal, diagonal, columns)?;
    let own = if node.value(0)?.is_float() { proto::FLOAT } else { proto::INT64 };
    node.inputs[0] = Some(Value::Whole(eye));
    convert(node, i32::try_from(node.int("dtype", own.into())).unwrap_or(0))
}

fn range(node: &mut Node) -> Result<Outputs> {
    let (start, end, step) = (node.number(0)?, node.number(1)?, node.number(2)?);
    ensure!(step != 0.0, "the step is 0");
    let is_exact = start.abs().max(end.abs()) < (1u64 << 52) as f64;
    ensure!(is_exact || node.value(0)?.is_float(), "a bound is past 2^52");
    let shape = vec![((end - start) / step).ceil() as usize];
    node.spend(&shape)?;
    let values = (0..shape[0]).map(|at| start + at as f64 * step);
    Ok(match node.value(0)?.is_float() {
        true => Known::floats(shape, values.map(|value| value as f32).collect()).into(),
        false => Known::ints(shape, values.map(|value| value as i64).collect()).into(),
    })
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
    convert(node, if node.value(1)?.is_float() { proto::FLOAT } else { proto::INT64 })
}

/// Doubles are held as floats. An integer is brought into the range of its type afterwards.
fn convert(node: &mut Node, to: i32) -> Result<Outputs> {
    let value = node.value(0)?;
    let to_float = matches!(to, proto::FLOAT | proto::DOUBLE);
    if !to_float && to != proto::BOOL && !proto::INTEGERS.contains(&to) {
        return Err(node.unsupported(&format!("to ONNX element type {to}")));
    }
    if to != proto::BOOL && to_float == value.is_float() {
        return Ok(value.into());
    }
    if let (false, Value::Known(Known { shape, data: Data::Floats(values) })) =
        (to == proto::BOOL, &value)
    {
        node.spend(shape)?;
        return Ok(Known::ints(shape.clone(), values.iter().map(|&x| truncate(x)).collect()).into());
    }
    let x = node.any(0)?;
    let tape = &mut *node.tape;
    if to_float {
        // The floats leave the parts of their integers behind.
        return Ok(if tape.is_rounded(x) { tape.detach(x)? } else { x }.into());
    }
    let whole = if to == proto::BOOL {
        let is_zero = tape.not(x)?;
        tape.not(is_zero)?
    } else {
        let x = tape.detach(x)?;
        let (size, sign) = (tape.unary(Func::Abs, x)?, tape.unary(Func::Sign, x)?);
        let size = tape.unary(Func::Floor, size)?;
        let whole = tape.binary(Func::Mul, size, sign)?;
        // PyTorch leaves open what becomes of a float outside this range.
        let range = Bounds(i32::MIN.into(), i32::MAX.into());
        if to == proto::INT32 { tape.within(whole, range) } else { whole }
    };
    Ok(Value::Whole(whole).into())
}
