//! What a lowering sees of its ONNX node: checked access to inputs and attributes.

use super::{Baked, Reshapes};
use crate::error::{Error, Result, ensure, invalid};
use crate::ir::{Id, Op, Tape};
use crate::limits;
use crate::onnx::proto;
use crate::onnx::tensor::{Data, Known};

#[derive(Clone)]
pub enum Value {
    Known(Known),
    Float(Id),
    /// Integers that come from the data. The tape holds them as `f32`.
    Whole(Id),
}

/// A node's results, in order.
pub struct Outputs(pub Vec<Value>);

impl From<Value> for Outputs {
    fn from(value: Value) -> Self {
        Self(vec![value])
    }
}

impl From<Id> for Outputs {
    fn from(id: Id) -> Self {
        Value::Float(id).into()
    }
}

impl From<Known> for Outputs {
    fn from(known: Known) -> Self {
        Value::Known(known).into()
    }
}

pub struct Node<'a> {
    pub proto: &'a proto::Node,
    /// The node's position in the graph.
    pub index: usize,
    pub inputs: Vec<Option<Value>>,
    /// The batch size that is being planned for.
    pub rows: usize,
    pub baked: Option<&'a Baked>,
    pub tape: &'a mut Tape,
    pub reshapes: &'a mut Reshapes,
    /// How many more values constant folding may produce.
    pub budget: &'a mut usize,
}

impl<'a> Node<'a> {
    pub fn has(&self, input: usize) -> bool {
        matches!(self.inputs.get(input), Some(Some(_)))
    }

    pub fn value(&self, input: usize) -> Result<Value> {
        let value = self.inputs.get(input).cloned().flatten();
        value.ok_or_else(|| invalid!("input {input} is missing"))
    }

    pub fn shape(&self, input: usize) -> Result<Vec<usize>> {
        Ok(match self.value(input)? {
            Value::Known(known) => known.shape,
            Value::Float(id) | Value::Whole(id) => self.tape.shape(id),
        })
    }

    /// An input as a float tensor on the tape.
    pub fn tensor(&mut self, input: usize) -> Result<Id> {
        match self.value(input)? {
            Value::Float(id) => Ok(id),
            Value::Known(Known { shape, data: Data::Floats(values) }) => {
                self.tape.push(Op::Constant(values), &[], shape)
            }
            _ => Err(self.unsupported("on integers")),
        }
    }

    /// An input that must be known when the model is planned.
    pub fn known(&self, input: usize) -> Result<Known> {
        match self.value(input)? {
            Value::Known(known) => Ok(known),
            _ => Err(Error::UnsupportedOperator(super::constant::not_folded(&self.proto.op_type))),
        }
    }

    /// An input that gives a shape, or at most one integer for each axis.
    pub fn list(&self, input: usize) -> Result<Vec<i64>> {
        match self.known(input)?.data {
            Data::Ints(values) if values.len() <= limits::RANK => Ok(values.to_vec()),
            _ => Err(invalid!("input {input} is not a list of at most {} integers", limits::RANK)),
        }
    }

    /// The axes, which older opsets give as an attribute and newer ones as an input.
    pub fn axes(&self, input: usize, rank: usize) -> Result<Vec<usize>> {
        let listed = match self.ints("axes") {
            Some(axes) => axes.to_vec(),
            None if self.has(input) => self.list(input)?,
            None => Vec::new(),
        };
        let mut axes = Vec::new();
        for number in listed {
            let axis = axis(number, rank)?;
            ensure!(!axes.contains(&axis), "axis {axis} is named twice");
            axes.push(axis);
        }
        Ok(axes)
    }

    pub fn attribute(&self, name: &str) -> Option<&'a proto::Attribute> {
        self.proto.attribute.iter().find(|attribute| attribute.name == name)
    }

    pub fn int(&self, name: &str, default: i64) -> i64 {
        self.attribute(name).map_or(default, |attribute| attribute.i())
    }

    pub fn float(&self, name: &str, default: f32) -> f32 {
        self.attribute(name).map_or(default, |attribute| attribute.f())
    }

    pub fn ints(&self, name: &str) -> Option<&'a [i64]> {
        self.attribute(name).map(|attribute| &attribute.ints[..])
    }

    pub fn text(&self, name: &str) -> Option<&'a [u8]> {
        self.attribute(name).map(|attribute| attribute.s())
    }

    /// Accounts for a folded tensor before it is made.
    pub fn spend(&mut self, shape: &[usize]) -> Result<()> {
        let left = self.budget.checked_sub(limits::values(shape)?);
        let limit = limits::FOLDED;
        *self.budget =
            left.ok_or_else(|| invalid!("constants fold to more than {limit} values"))?;
        Ok(())
    }

    /// Refuses a form of the operator that has no lowering.
    pub fn unsupported(&self, form: &str) -> Error {
        Error::UnsupportedOperator(format!("{} ({form})", self.proto.op_type))
    }
}

/// Resolves an axis that may count from the end.
pub fn axis(number: i64, rank: usize) -> Result<usize> {
    let rank = rank as i64;
    ensure!((-rank..rank).contains(&number), "axis {number} is out of range for {rank} axes");
    Ok(number.rem_euclid(rank) as usize)
}
