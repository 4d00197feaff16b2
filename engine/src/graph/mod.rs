//! A validated model, and the forms in which it is stored and saved.

mod freeze;
mod local;
mod meaning;
mod ports;
mod ranges;
mod refusals;
mod state;
mod tables;
#[cfg(not(target_arch = "wasm32"))]
mod tensors;
mod warnings;

use std::fmt;
use std::sync::Arc;

pub use meaning::{Form, Meaning};
use prost::Message;
pub use state::{StateTensor, StateValues};
pub use tables::Table;

use self::ports::{Cost, Ports};
use crate::error::{Error, ensure};
use crate::lower::{self, Forward, Mode, Source, Training};
use crate::onnx::formulas::correct_formulas;
use crate::onnx::tidy::tidy;
use crate::onnx::{self, external, proto, roles, tensor, weights};
use crate::{Parameter, Port};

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
    /// Reads what [`Graph::to_bytes`] wrote. The initial weights are zeros. What its exporter did
    /// was undone before it was stored, so a page that loads it needs none of `export`.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        #[cfg(not(target_arch = "wasm32"))]
        if onnx::is_tensors(bytes) {
            return Self::from_stored_tensors(bytes);
        }
        let mut model = onnx::decode(bytes)?;
        external::inline(&mut model.graph, &mut |_| {
            Err("a stored graph has no other files".into())
        })?;
        ensure!(
            roles::are_written(&model.graph),
            "it is not a stored graph from this version of Covey"
        );
        correct_formulas(&mut model.graph);
        tidy(&mut model.graph);
        lower::check_operators(&model.graph)?;
        let has_values =
            |one: &proto::Tensor| !one.raw_data.is_empty() || !one.float_data.is_empty();
        Self::new(model, &has_values, false, Vec::new())
    }

    /// Validates a model whose roles are written, and takes its trained weights out of it.
    pub(crate) fn new(
        mut model: proto::Model,
        is_frozen: &dyn Fn(&proto::Tensor) -> bool,
        has_weights: bool,
        mut warnings: Vec<String>,
    ) -> Result<Self, Error> {
        #[cfg(not(target_arch = "wasm32"))]
        if model.graph.output.is_empty() {
            return Self::of_tensors(model, is_frozen, has_weights, warnings);
        }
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

    /// One self-contained ONNX file with these weights. Only what its export froze stays frozen.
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
        #[cfg(not(target_arch = "wasm32"))]
        self.check_runs()?;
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

    /// How many values that output has for a batch of `rows`.
    pub(crate) fn output_len(&self, output: usize, rows: usize) -> Result<usize, Error> {
        if self.has_rows(output) {
            return Ok(rows * self.outputs()[output].row_len());
        }
        let forward = self.forward(rows, None)?;
        Ok(forward.tape.len(forward.outputs[output].0))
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

fn frozen_values(source: &Source) -> impl Iterator<Item = Result<Arc<[f32]>, Error>> {
    let mut frozen = source.frozen.iter().peekable();
    let tensors = source.model.graph.initializer.iter();
    tensors
        .filter(move |one| frozen.next_if(|next| next.name == one.name).is_some())
        .map(tensor::floats)
}
