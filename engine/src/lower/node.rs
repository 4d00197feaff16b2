//! What a lowering sees of its ONNX node: checked access to inputs and attributes.

use std::rc::Rc;

use super::batch::{Baked, Batch};
use crate::error::{Error, Result, ensure, invalid};
use crate::ir::{Id, Op, Tape};
use crate::limits;
use crate::onnx::tensor::{Data, Known};
use crate::onnx::{notes, proto};

#[derive(Clone)]
pub enum Value {
    Known(Known),
    Float(Id),
    /// Integers, or booleans as 0 and 1, that a step computes. The tape holds the nearest `f32`.
    Whole(Id),
    Sequence(Rc<[Value]>),
}

impl Value {
    pub fn of_kind(is_float: bool, id: Id) -> Self {
        if is_float { Self::Float(id) } else { Self::Whole(id) }
    }

    pub fn is_float(&self) -> bool {
        matches!(self, Self::Float(_) | Self::Known(Known { data: Data::Floats(_), .. }))
    }

    pub fn id(&self) -> Option<Id> {
        match *self {
            Self::Float(id) | Self::Whole(id) => Some(id),
            _ => None,
        }
    }

    /// Puts it on the tape, if it is not there yet.
    pub fn on(&self, tape: &mut Tape, notes: &mut Notes) -> Result<Id> {
        let Self::Known(known) = self else {
            return self.id().ok_or_else(|| invalid!("a sequence is used as a tensor"));
        };
        match (&known.data, known.uniform()) {
            (Data::Floats(_), Some(number)) => tape.filled(number, &known.shape),
            (Data::Floats(all), None) => {
                tape.push(Op::Constant(all.clone()), &[], known.shape.clone())
            }
            (Data::Ints(all), Some(_)) => tape.integers(&all[..1], &known.shape),
            (Data::Ints(all), None) => {
                notes.spend(&[all.len() / 16])?;
                tape.integers(all, &known.shape)
            }
        }
    }
}

#[derive(Clone, Copy)]
pub struct Mode<'a> {
    pub rows: usize,
    pub baked: Option<&'a Baked>,
    pub training: Option<Training<'a>>,
}

#[derive(Clone, Copy)]
pub struct Training<'a> {
    /// For each parameter, whether this step may change it.
    pub moves: &'a [bool],
    /// The shared buffer that starts with the key of this step's noise.
    pub key: usize,
}

/// What lowerings find out besides their results.
#[derive(Default)]
pub struct Notes {
    pub batch: Batch,
    /// Each running statistic that the step changes, and its new value.
    pub statistics: Vec<(Id, Id)>,
    /// Each tensor of indexes, and the length of the axis that it indexes.
    pub lookups: Vec<(Id, usize)>,
    /// How many values constant folding has produced.
    pub folded: usize,
    /// What version 0.1.0 of the SDK does wrongly with some operator of the model.
    pub released_fault: Option<&'static str>,
}

impl Notes {
    pub fn spend(&mut self, shape: &[usize]) -> Result<()> {
        self.folded += limits::values(shape)?;
        let limit = limits::FOLDED;
        ensure!(self.folded <= limit, "constants fold to more than {limit} values");
        Ok(())
    }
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

pub type Lowering = fn(&mut Node) -> Result<Outputs>;
pub type Table = &'static [(&'static str, Lowering)];

pub struct Node<'a> {
    pub proto: &'a proto::Node,
    /// The node's position in the graph.
    pub index: usize,
    pub inputs: Vec<Option<Value>>,
    pub mode: Mode<'a>,
    pub tape: &'a mut Tape,
    pub notes: &'a mut Notes,
}

impl<'a> Node<'a> {
    pub fn has(&self, input: usize) -> bool {
        matches!(self.inputs.get(input), Some(Some(_)))
    }

    #[inline(never)]
    pub fn value(&self, input: usize) -> Result<Value> {
        let value = self.inputs.get(input).cloned().flatten();
        value.ok_or_else(|| invalid!("input {input} is missing"))
    }

    /// Whether the node names this output.
    #[inline(never)]
    pub fn gives(&self, output: usize) -> bool {
        self.proto.output.get(output).is_some_and(|name| !name.is_empty())
    }

    #[inline(never)]
    pub fn shape(&self, input: usize) -> Result<Vec<usize>> {
        match self.value(input)? {
            Value::Known(known) => Ok(known.shape),
            Value::Float(id) | Value::Whole(id) => Ok(self.tape.shape(id)),
            Value::Sequence(_) => Err(invalid!("input {input} is a sequence")),
        }
    }

    /// An input as a tensor on the tape, whatever its element type.
    #[inline(never)]
    pub fn any(&mut self, input: usize) -> Result<Id> {
        self.value(input)?.on(self.tape, self.notes)
    }

    /// An input as a float tensor on the tape.
    #[inline(never)]
    pub fn tensor(&mut self, input: usize) -> Result<Id> {
        if self.value(input)?.is_float() {
            self.any(input)
        } else {
            Err(self.unsupported("on integers"))
        }
    }

    #[inline(never)]
    pub fn optional(&mut self, input: usize) -> Result<Option<Id>> {
        self.has(input).then(|| self.any(input)).transpose()
    }

    /// A result with the element type of an input.
    #[inline(never)]
    pub fn like(&self, input: usize, id: Id) -> Result<Value> {
        Ok(Value::of_kind(self.value(input)?.is_float(), id))
    }

    /// The number that fills a value, where that is plain to see.
    pub fn uniform(&self, value: &Value) -> Option<f32> {
        if let Value::Known(known) = value {
            return known.uniform();
        }
        self.tape.uniform(value.id()?)
    }

    /// The same, unless it is an integer that a float may have rounded.
    pub fn filler(&self, value: &Value) -> Option<f32> {
        self.uniform(value).filter(|x| value.is_float() || x.abs() < limits::WHOLE as f32)
    }

    /// Whether the node has one of Covey's [notes].
    #[inline(never)]
    pub fn is_marked(&self, key: &str) -> bool {
        notes::get(self.proto, key).is_some()
    }

    /// An input that must be known when the model is planned.
    #[inline(never)]
    pub fn known(&self, input: usize) -> Result<Known> {
        match self.value(input)? {
            Value::Known(known) => Ok(known),
            _ => Err(self.unsupported(&format!("whose input {input} is computed from the data"))),
        }
    }

    /// A known input of at most `most` integers.
    pub fn integers(&self, input: usize, most: usize) -> Result<Vec<i64>> {
        match self.known(input)?.data {
            Data::Ints(values) if values.len() <= most => Ok(values.to_vec()),
            _ => Err(invalid!("input {input} is not a list of at most {most} integers")),
        }
    }

    /// An input that gives a shape, or at most one integer for each axis.
    #[inline(never)]
    pub fn list(&self, input: usize) -> Result<Vec<i64>> {
        self.integers(input, limits::RANK)
    }

    /// A known input that is one number. Floats are exact in it, and integers up to 2⁵³.
    pub fn number(&self, input: usize) -> Result<f64> {
        match self.known(input)?.data {
            Data::Floats(values) if values.len() == 1 => Ok(values[0].into()),
            Data::Ints(values) if values.len() == 1 => Ok(values[0] as f64),
            _ => Err(invalid!("input {input} is not a single number")),
        }
    }

    /// The `axis` attribute, as an axis of the first input.
    #[inline(never)]
    pub fn axis(&self, default: i64) -> Result<usize> {
        axis(self.int("axis", default), self.shape(0)?.len())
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

    #[inline(never)]
    pub fn attribute(&self, name: &str) -> Option<&'a proto::Attribute> {
        self.proto.attribute.iter().find(|attribute| attribute.name == name)
    }

    #[inline(never)]
    pub fn int(&self, name: &str, default: i64) -> i64 {
        self.attribute(name).map_or(default, |attribute| attribute.i())
    }

    #[inline(never)]
    pub fn float(&self, name: &str, default: f32) -> f32 {
        self.attribute(name).map_or(default, |attribute| attribute.f())
    }

    #[inline(never)]
    pub fn ints(&self, name: &str) -> Option<&'a [i64]> {
        self.attribute(name).map(|attribute| &attribute.ints[..])
    }

    #[inline(never)]
    pub fn text(&self, name: &str) -> Option<&'a [u8]> {
        self.attribute(name).map(|attribute| attribute.s())
    }

    /// Accounts for a folded tensor before it is made.
    pub fn spend(&mut self, shape: &[usize]) -> Result<()> {
        self.notes.spend(shape)
    }

    /// Refuses a form of the operator that has no lowering.
    #[inline(never)]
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
