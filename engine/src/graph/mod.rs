//! A validated model: what it takes, gives and trains, and its way to and from ONNX files.

mod freeze;
mod local;
mod meaning;
mod ports;
mod ranges;
mod refusals;
mod state;
mod tables;
mod warnings;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

pub use meaning::{Form, Meaning};
use prost::Message;
pub use state::{StateTensor, StateValues};
pub use tables::Table;

use self::ports::{Cost, Ports};
use crate::error::{Error, ensure};
use crate::lower::{self, Forward, Mode, Source, Training};
use crate::onnx::{self, EXPORT_LINE, external, proto, roles, tensor, tidy, weights};
use crate::step::{self, Job, Labels, Objective, Recipe};
use crate::{FitOptions, export};

/// A boolean input is `I32`, and takes 0 and 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    F32,
    I32,
    I64,
}

/// An input or an output.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub name: String,
    pub element: Element,
    /// The shape without the batch axis, which a scalar loss does not have.
    pub row_shape: Vec<usize>,
}

impl Port {
    pub fn row_len(&self) -> usize {
        self.row_shape.iter().product()
    }

    pub(crate) fn names(ports: &[Self]) -> String {
        let names: Vec<&str> = ports.iter().map(|port| port.name.as_str()).collect();
        format!("\"{}\"", names.join("\", \""))
    }
}

/// A trained tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameter {
    pub name: String,
    pub shape: Vec<usize>,
    /// Where its values are among the flat weights.
    pub range: Range<usize>,
    /// Whether it is a running mean or variance of a BatchNorm. Training changes those, and a
    /// federation averages them, but no optimizer touches them.
    pub statistic: bool,
    /// Whether it was [set aside](Graph::set_aside). No proximal term pulls on it.
    pub local: bool,
    /// Whether it is one of the [tables](Graph::set_tables).
    pub table: bool,
}

/// A model whose operators are all supported and whose forward pass has a plan. Clones share it.
#[derive(Clone)]
pub struct Graph(Arc<Inner>);

struct Inner {
    source: Source,
    ports: Ports,
    weights: Vec<f32>,
    warnings: Vec<String>,
}

impl Graph {
    /// Reads a file that holds its own weights.
    pub fn from_onnx(bytes: &[u8]) -> Result<Self, Error> {
        Self::from_onnx_with(bytes, &mut |_| Err(format!("export one file, with {EXPORT_LINE}")))
    }

    /// Reads a file whose weights may be in other files, which `external` gives by their paths
    /// from the model's folder. It is never asked for a path that is absolute or has a `..`.
    pub fn from_onnx_with(
        bytes: &[u8],
        external: &mut dyn FnMut(&str) -> Result<Vec<u8>, String>,
    ) -> Result<Self, Error> {
        let mut model = decode(bytes)?;
        external::inline(&mut model.graph, external)?;
        roles::unmark(&mut model.graph);
        let is_known = roles::are_written(&model.graph);
        let warnings = if is_known { Vec::new() } else { export::interpret(&mut model)? };
        Self::new(model, &|_| false, true, warnings)
    }

    /// Reads what [`Graph::to_bytes`] wrote. The initial weights are zeros.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let mut model = decode(bytes)?;
        external::inline(&mut model.graph, &mut |_| {
            Err("a stored graph has no other files".into())
        })?;
        ensure!(
            roles::are_written(&model.graph),
            "it is not a stored graph from this version of Covey"
        );
        let has_values =
            |one: &proto::Tensor| !one.raw_data.is_empty() || !one.float_data.is_empty();
        Self::new(model, &has_values, false, Vec::new())
    }

    /// Validates a model whose roles are written, and takes its trained weights out of it.
    fn new(
        mut model: proto::Model,
        is_frozen: &dyn Fn(&proto::Tensor) -> bool,
        has_weights: bool,
        mut warnings: Vec<String>,
    ) -> Result<Self, Error> {
        let [parameters, frozen] = roles::parameters(&model.graph, is_frozen)?;
        let (inputs, baked_rows) = onnx::inputs(&model.graph)?;
        let taken =
            has_weights.then(|| weights::take(&mut model.graph, &parameters)).transpose()?;
        let source = Source { model, inputs, parameters, frozen };
        frozen_values(&source).try_for_each(|values| values.map(drop))?;
        let mut ports = Ports::new(&source, baked_rows)?;

        for (input, port) in source.model.graph.input.iter().enumerate() {
            if onnx::element(port) == proto::BOOL {
                ports.bounds[input] = vec![2];
            }
        }
        // Freezing makes a graph anew, with the warnings that it had.
        warnings
            .extend(warnings::baked_batch(&ports).filter(|warning| !warnings.contains(warning)));
        let count = source.parameters.last().map_or(0, |last| last.range.end);
        let weights = taken.unwrap_or_else(|| vec![0.0; count]);
        Ok(Self(Arc::new(Inner { source, ports, weights, warnings })))
    }

    /// The model without the values of its parameters, and without the exporter's notes on where
    /// each node came from. Frozen tensors keep their values. The same model always gives the
    /// same bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.source.model.encode_to_vec()
    }

    /// One self-contained ONNX file with these weights. Nothing in it is frozen.
    pub fn to_onnx(&self, weights: &[f32]) -> Result<Vec<u8>, Error> {
        self.to_onnx_with(weights, &[])
    }

    /// The same, with these keys of the file's `metadata_props` set, or removed by `None`.
    pub fn to_onnx_with(
        &self,
        weights: &[f32],
        metadata: &[(&str, Option<&str>)],
    ) -> Result<Vec<u8>, Error> {
        self.check_weights(weights)?;
        let mut model = self.0.source.model.clone();
        for &(key, value) in metadata {
            model.metadata_props.retain(|entry| entry.key != key);
            let entry = value.map(|value| proto::Entry { key: key.into(), value: value.into() });
            model.metadata_props.extend(entry);
        }
        weights::put(&mut model.graph, self.parameters(), weights);
        Ok(model.encode_to_vec())
    }

    /// A value in the file's `metadata_props`.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        let mut entries = self.0.source.model.metadata_props.iter();
        entries.find(|entry| entry.key == key).map(|entry| entry.value.as_str())
    }

    pub fn inputs(&self) -> &[Port] {
        &self.0.source.inputs
    }

    pub fn outputs(&self) -> &[Port] {
        &self.0.ports.outputs
    }

    pub fn parameters(&self) -> &[Parameter] {
        &self.0.source.parameters
    }

    /// The number of trained values.
    pub fn parameter_count(&self) -> usize {
        self.0.weights.len()
    }

    /// Every parameter's values, in the order of [`Graph::parameters`], each laid out as in ONNX.
    pub fn initial_weights(&self) -> &[f32] {
        &self.0.weights
    }

    /// Sentences on what the export may have changed, for the person who made it.
    pub fn warnings(&self) -> &[String] {
        &self.0.warnings
    }

    /// Plans a training step without running it.
    pub fn check_training(&self, options: &FitOptions) -> Result<(), Error> {
        let job = Job::Train(Recipe::new(self, options, false)?);
        step::plan(self, &job, options.batch_size).map(drop)
    }

    /// What labels the loss takes, and how many of them a row has.
    pub fn labels(&self, options: &FitOptions) -> Result<(Labels, usize), Error> {
        Objective::new(self, options).map(|objective| (objective.labels, objective.per_row))
    }

    /// What the loss takes its output's values for.
    pub fn form(&self, options: &FitOptions) -> Result<Form, Error> {
        Objective::new(self, options).map(|objective| objective.form)
    }

    /// The model with its initial weights in it.
    fn filled(&self) -> proto::Model {
        let mut model = self.0.source.model.clone();
        weights::put(&mut model.graph, self.parameters(), self.initial_weights());
        model
    }

    pub(crate) fn check_weights(&self, weights: &[f32]) -> Result<(), Error> {
        let (given, count) = (weights.len(), self.parameter_count());
        if given == count {
            return Ok(());
        }
        Err(Error::InvalidData(format!("{given} weights were given for {count} parameters")))
    }

    /// The position of the named output, or else of the first.
    pub fn output(&self, name: Option<&str>) -> Result<usize, Error> {
        let Some(name) = name else { return Ok(0) };
        self.outputs().iter().position(|port| port.name == name).ok_or_else(|| {
            let known = Port::names(self.outputs());
            Error::InvalidOptions(format!("the model has no output \"{name}\"; it has {known}"))
        })
    }

    /// Whether an output starts with the batch axis.
    pub(crate) fn has_rows(&self, output: usize) -> bool {
        self.0.ports.has_rows[output]
    }

    pub(crate) fn meaning(&self, output: usize) -> Meaning {
        self.0.ports.meanings[output]
    }

    /// What the values of an input must be below, over and over, where they are indexes.
    /// `usize::MAX` marks a value that is not one.
    pub fn bounds(&self, input: usize) -> &[usize] {
        &self.0.ports.bounds[input]
    }

    /// The parameters and then the frozen tensors, which is the order of their shared buffers.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = &Parameter> {
        self.parameters().iter().chain(&self.0.source.frozen)
    }

    pub(crate) fn frozen_values(&self) -> impl Iterator<Item = Result<Arc<[f32]>, Error>> {
        frozen_values(&self.0.source)
    }

    pub(crate) fn row_cost(&self) -> Cost {
        self.0.ports.row_cost
    }

    pub(crate) fn forward(
        &self,
        rows: usize,
        training: Option<Training>,
    ) -> Result<Forward, Error> {
        let Inner { source, ports, .. } = &*self.0;
        let forward = lower::forward(source, Mode { rows, baked: ports.baked.as_ref(), training })?;
        ports.check(&forward, rows)?;
        Ok(forward)
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Graph")
            .field("inputs", &self.inputs())
            .field("outputs", &self.outputs())
            .field("parameters", &self.parameters())
            .finish()
    }
}

fn decode(bytes: &[u8]) -> Result<proto::Model, Error> {
    let mut model = onnx::decode(bytes)?;
    export::prepare(&mut model)?;
    export::correct_formulas(&mut model.graph);
    export::mark_ties(&mut model.graph);
    tidy::tidy(&mut model.graph);
    export::restore_masks(&mut model.graph)?;
    lower::check_operators(&model.graph)?;
    Ok(model)
}

fn frozen_values(source: &Source) -> impl Iterator<Item = Result<Arc<[f32]>, Error>> {
    let mut frozen = source.frozen.iter().peekable();
    let tensors = source.model.graph.initializer.iter();
    tensors
        .filter(move |one| frozen.next_if(|next| next.name == one.name).is_some())
        .map(tensor::floats)
}
