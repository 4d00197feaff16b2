//! A validated model: what it takes, gives and trains, and its way to and from ONNX files.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use prost::Message;

use crate::error::{Error, ensure, invalid};
use crate::lower::{self, Baked, Forward, Source};
use crate::onnx::{self, EXPORT_LINE, external, parameters, proto};
use crate::step::{self, Job, Recipe};
use crate::{FitOptions, limits, plan};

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
    /// The shape without the batch axis.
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
}

/// A model whose operators are all supported and whose forward pass has a plan. Clones share it.
#[derive(Clone)]
pub struct Graph(Arc<Inner>);

struct Inner {
    source: Source,
    outputs: Vec<Port>,
    weights: Vec<f32>,
    row_cost: Cost,
}

/// Roughly what one row adds to a forward pass.
#[derive(Clone, Copy)]
pub(crate) struct Cost {
    /// In values.
    pub memory: u64,
    /// In multiply-adds.
    pub work: u64,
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
        let mut inner = Inner::new(onnx::decode(bytes)?, external)?;
        let source = &mut inner.source;
        inner.weights = parameters::take(&mut source.model.graph, &source.parameters)?;
        Ok(Self(Arc::new(inner)))
    }

    /// Reads what [`Graph::skeleton`] wrote. The initial weights are zeros.
    pub fn from_skeleton(bytes: &[u8]) -> Result<Self, Error> {
        let external = &mut |_: &str| Err("a skeleton has no other files".to_owned());
        let mut inner = Inner::new(onnx::decode(bytes)?, external)?;
        inner.weights = vec![0.0; inner.source.parameters.last().map_or(0, |last| last.range.end)];
        Ok(Self(Arc::new(inner)))
    }

    /// The model without the values of its parameters, and without the exporter's notes on where
    /// each node came from. The same model always gives the same bytes.
    pub fn skeleton(&self) -> Vec<u8> {
        self.0.source.model.encode_to_vec()
    }

    /// One self-contained ONNX file with these weights.
    pub fn to_onnx(&self, weights: &[f32]) -> Result<Vec<u8>, Error> {
        self.check_weights(weights)?;
        let mut model = self.0.source.model.clone();
        parameters::put(&mut model.graph, self.parameters(), weights);
        Ok(model.encode_to_vec())
    }

    pub fn inputs(&self) -> &[Port] {
        &self.0.source.inputs
    }

    pub fn outputs(&self) -> &[Port] {
        &self.0.outputs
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

    /// Plans a training step without running it.
    pub fn check_training(&self, options: &FitOptions) -> Result<(), Error> {
        options.validate()?;
        let job = Job::Train(Recipe::new(options, false));
        step::plan(self, job, options.batch_size).map(drop)
    }

    pub(crate) fn check_weights(&self, weights: &[f32]) -> Result<(), Error> {
        let (given, count) = (weights.len(), self.parameter_count());
        if given == count {
            return Ok(());
        }
        Err(Error::InvalidData(format!("{given} weights were given for {count} parameters")))
    }

    /// The number of classes that the first output scores.
    pub(crate) fn classes(&self) -> Result<usize, Error> {
        let Port { name, row_shape, .. } = &self.outputs()[0];
        match row_shape[..] {
            [classes] if (2..=limits::WHOLE).contains(&classes) => Ok(classes),
            _ => Err(invalid!(
                "cross-entropy needs one logit for each of two or more classes, but a row of \
                 output \"{name}\" has shape {row_shape:?}"
            )),
        }
    }

    pub(crate) fn row_cost(&self) -> Cost {
        self.0.row_cost
    }

    pub(crate) fn forward(&self, rows: usize) -> Result<Forward, Error> {
        let forward = lower::forward(&self.0.source, rows)?;
        check_rows(&forward, self.outputs())?;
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

impl Inner {
    /// Validates everything but the parameters' values, and leaves `weights` empty.
    fn new(mut model: proto::Model, read: &mut external::Reader) -> Result<Self, Error> {
        lower::check_operators(&model.graph)?;
        let parameters = parameters::find(&model)?;
        parameters::drop_notes(&mut model.graph, &parameters);
        let (inputs, baked_rows) = onnx::inputs(&model.graph)?;
        external::inline(&mut model.graph, read)?;
        let mut source = Source { model, inputs, parameters, baked: None };

        // Lowering at two batch sizes shows that the model has no favourite.
        let first = lower::forward(&source, baked_rows.unwrap_or(3))?;
        let described = source.model.graph.output.iter().zip(&first.outputs);
        let outputs: Vec<Port> = described
            .map(|(output, &id)| Port {
                name: output.name.clone(),
                element: Element::F32,
                row_shape: first.tape.shape(id)[1..].to_vec(),
            })
            .collect();
        source.baked = baked_rows.map(|rows| Baked { rows, reshapes: first.reshapes });
        let rows = if baked_rows == Some(2) { 3 } else { 2 };
        let second = lower::forward(&source, rows)
            .and_then(|second| check_rows(&second, &outputs).map(|()| second))
            .map_err(|error| match (error, baked_rows) {
                (Error::InvalidModel(cause), Some(baked)) => invalid!(
                    "it works only for batches of {baked} ({cause}); export it with \
                     dynamic_shapes=({{0: torch.export.Dim(\"batch\")}},)"
                ),
                (error, _) => error,
            })?;

        let plan = plan::compile(&second.tape, &second.outputs, &[])?;
        let row_cost =
            Cost { memory: plan.memory() / rows as u64, work: plan.work() / rows as u64 };
        Ok(Self { source, outputs, weights: Vec::new(), row_cost })
    }
}

fn check_rows(forward: &Forward, outputs: &[Port]) -> Result<(), Error> {
    for (&id, Port { name, row_shape, .. }) in forward.outputs.iter().zip(outputs) {
        ensure!(
            forward.tape.shape(id)[1..] == row_shape[..],
            "the rows of output \"{name}\" change shape with the batch size"
        );
    }
    Ok(())
}
