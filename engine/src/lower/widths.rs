//! Follows which tensors are integers of fewer than 64 bits, and wraps their values around as
//! PyTorch does when they overflow.

use std::collections::HashMap;

use super::node::{Notes, Value};
use crate::error::Result;
use crate::ir::{Bounds, IntFunc, Tape};
use crate::onnx::proto;
use crate::onnx::tensor::{Data, Known};
use crate::{limits, onnx};

/// By a tensor's name, the ONNX element type of the values that it has or that it came from.
pub struct Widths<'a>(HashMap<&'a str, usize>);

impl<'a> Widths<'a> {
    pub fn new(graph: &'a proto::Graph) -> Self {
        let mut types = HashMap::new();
        for port in &graph.input {
            types.insert(port.name.as_str(), onnx::element(port) as usize);
        }
        for tensor in &graph.initializer {
            types.insert(tensor.name.as_str(), tensor.data_type as usize);
        }
        Self(types)
    }

    fn of(&self, name: Option<&String>) -> i32 {
        name.and_then(|name| self.0.get(name.as_str())).map_or(0, |&kind| kind as i32)
    }

    /// The values that an input of the graph can have, if they are integers.
    pub fn bounds(&self, name: &String) -> Bounds {
        let most = (limits::WHOLE - 1) as f64;
        if self.of(Some(name)) == proto::BOOL { Bounds::BOOLEAN } else { Bounds(-most, most) }
    }

    /// Notes the type of the node's outputs, and gives it.
    pub fn follow(&mut self, node: &'a proto::Node) -> i32 {
        let mut attributes = node.attribute.iter();
        let kind = match node.op_type.as_str() {
            "Cast" => attributes.find(|one| one.name == "to").map_or(0, |to| to.i() as i32),
            "Constant" | "ConstantOfShape" => {
                attributes.find_map(|one| one.t.as_ref()).map_or(0, |value| value.data_type)
            }
            "CastLike" | "Where" => self.of(node.input.get(1)),
            "OneHot" => self.of(node.input.get(2)),
            "Shape" | "Size" | "ArgMax" | "ArgMin" | "EyeLike" => proto::INT64,
            _ => self.of(node.input.first()),
        };
        for name in &node.output {
            self.0.insert(name, kind as usize);
        }
        kind
    }
}

/// Brings a value into the range of its element type.
pub fn wrap(value: Value, kind: i32, tape: &mut Tape, notes: &mut Notes) -> Result<Value> {
    let (least, count): (i64, i64) = match kind {
        proto::UINT8 => (0, 1 << 8),
        proto::INT8 => (i8::MIN.into(), 1 << 8),
        proto::INT16 => (i16::MIN.into(), 1 << 16),
        proto::INT32 => (i32::MIN.into(), 1 << 32),
        _ => return Ok(value),
    };
    let fits = |Bounds(low, high)| low >= least as f64 && high < (least + count) as f64;
    Ok(match value {
        Value::Known(Known { shape, data: Data::Ints(values) }) => {
            notes.spend(&[values.len() / 16])?;
            let wrapped =
                values.iter().map(|value| (value.wrapping_sub(least) & (count - 1)) + least);
            Value::Known(Known::ints(shape, wrapped.collect()))
        }
        Value::Whole(x) if !fits(tape.bounds(x)) => {
            let x = tape.exact_with(IntFunc::Sub, x, least)?;
            let x = tape.exact_with(IntFunc::Mod, x, count)?;
            Value::Whole(tape.exact_with(IntFunc::Add, x, least)?)
        }
        other => other,
    })
}
