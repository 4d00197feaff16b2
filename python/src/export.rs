//! The engine's side of `covey.export`: it writes the file, and trains it beside PyTorch.

use covey_engine::{
    Backend, Dataset, Error, FitOptions, Form, Graph, Labels, Loss, Model, Optimizer, Recorded,
    Values,
};
use covey_server::task_file::TaskFile;
use covey_shared::task::Task;
use covey_shared::{Digest, training};
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::error::raise;

fn refused(error: Error) -> PyErr {
    raise(covey_model::Error::from(error.clone()).code(), error)
}

fn parse(task: &str) -> PyResult<Task> {
    Task::from_toml(task).map_err(|error| raise("invalid-options", error))
}

fn wait<T>(work: impl Future<Output = Result<T, Error>>) -> PyResult<T> {
    tokio::runtime::Builder::new_current_thread().build()?.block_on(work).map_err(refused)
}

fn floats<'py>(py: Python<'py>, values: &[f32]) -> Bound<'py, PyByteArray> {
    PyByteArray::new(py, &covey_shared::weights::to_bytes(values))
}

/// Gives the file to write. `state` has each name of the `state_dict`, the name
/// under which the file holds its tensor, and for a parameter whether it trains.
#[pyfunction]
pub fn record_export(
    py: Python,
    onnx: &[u8],
    state: Vec<(String, String, Option<bool>)>,
) -> PyResult<Vec<u8>> {
    let recorded = |(name, held, trains)| match trains {
        _ if name != held => (name, Recorded::Tied(held)),
        Some(true) => (name, Recorded::Trained),
        Some(false) => (name, Recorded::Frozen),
        None => (name, Recorded::Buffer),
    };
    let state = Vec::from_iter(state.into_iter().map(recorded));
    let write = || {
        let graph = Graph::from_recorded(onnx, &state)?;
        graph.to_onnx(graph.initial_weights())
    };
    py.detach(write).map_err(refused)
}

/// A task's `model`, its loss if that has a name, and else the output that is its loss.
#[pyfunction]
pub fn read_task(task: &str) -> PyResult<(String, Option<String>, Option<String>)> {
    let Task { model, train, .. } = parse(task)?;
    Ok(match train.loss {
        training::Loss::Named(name) => (model, Some(name), None),
        training::Loss::Output { output } => (model, None, Some(output)),
    })
}

/// What `covey check` does, apart from reading a test set.
#[pyfunction]
pub fn check_task(py: Python, onnx: &[u8], task: &str) -> PyResult<()> {
    py.detach(|| {
        let graph = Graph::from_onnx(onnx).map_err(refused)?;
        let file = TaskFile::new(parse(task)?, graph, Digest::of(&[]), None);
        file.map(drop).map_err(|error| raise("invalid-model", error))
    })
}

/// A model on the CPU, as a client of the task gets it. Tables and local parameters stay among the
/// trained ones, since a client trains them like any other.
#[pyclass(unsendable)]
pub struct Engine {
    model: Model,
    options: FitOptions,
    /// What the task freezes beyond the file.
    #[pyo3(get)]
    frozen: Vec<String>,
}

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python, onnx: &[u8], task: &str) -> PyResult<Self> {
        let train = parse(task)?.train;
        let open = async {
            let stated = covey_model::fit_options(&train, 0)?;
            let whole = Graph::from_onnx(onnx)?;
            let chosen = whole.train_only(&train.trainable)?.freeze(&train.freeze)?;
            let names = whole.parameters().iter().map(|parameter| parameter.name.clone());
            let frozen =
                names.filter(|name| chosen.parameters().iter().all(|kept| kept.name != *name));
            // The optimizer is the engine's own, and the export has no say in it.
            let options = FitOptions {
                loss: stated.loss,
                output: stated.output,
                batch_size: stated.batch_size,
                optimizer: Optimizer::Sgd,
                shuffle: false,
                ignore_label: None,
                ..FitOptions::default()
            };
            let model = Model::new(Graph::from_bytes(&chosen.to_bytes())?, Backend::Cpu).await?;
            Ok(Self { model, options, frozen: frozen.collect() })
        };
        py.detach(|| wait(open))
    }

    /// The name of each tensor that trains, in the order of the weights, and whether it is a
    /// running statistic.
    #[getter]
    fn trained(&self) -> Vec<(String, bool)> {
        let parameters = self.model.graph().parameters().iter();
        parameters.map(|parameter| (parameter.name.clone(), parameter.statistic)).collect()
    }

    /// For each input, what its values must be below where they are indexes, over and over.
    #[getter]
    fn bounds(&self) -> Vec<Vec<Option<usize>>> {
        let graph = self.model.graph();
        let known = |&bound: &usize| (bound != usize::MAX).then_some(bound);
        (0..graph.inputs().len()).map(|at| graph.bounds(at).iter().map(known).collect()).collect()
    }

    #[getter]
    fn batch_size(&self) -> usize {
        self.options.batch_size
    }

    /// How the loss reads the model: the output, what its values are, how many classes a label has
    /// if it has any, and how far apart they lie.
    fn objective(&self) -> PyResult<(String, &'static str, Option<usize>, usize)> {
        let (graph, options) = (self.model.graph(), &self.options);
        let output = match &options.loss {
            Loss::Output(name) => Some(name),
            _ => options.output.as_ref(),
        };
        let read = || {
            let output = graph.outputs()[graph.output(output.map(String::as_str))?].name.clone();
            let form = match graph.form(options)? {
                Form::Logits => "logits",
                Form::Probabilities => "probabilities",
                Form::LogProbabilities => "log-probabilities",
            };
            let classes = match graph.labels(options)?.0 {
                Labels::Classes(count) => Some(count),
                _ => None,
            };
            Ok((output, form, classes, graph.class_stride(options)?))
        };
        read().map_err(refused)
    }

    fn predict<'py>(
        &mut self,
        py: Python<'py>,
        weights: PyBuffer<f32>,
        inputs: Vec<PyBuffer<f32>>,
        output: &str,
    ) -> PyResult<Bound<'py, PyByteArray>> {
        let inputs = self.load(py, &weights, &inputs)?;
        let model = &mut self.model;
        Ok(floats(py, &py.detach(|| wait(model.predict(&inputs, Some(output))))?))
    }

    /// One step of SGD on all the rows. It gives the loss and the new weights.
    fn step<'py>(
        &mut self,
        py: Python<'py>,
        weights: PyBuffer<f32>,
        inputs: Vec<PyBuffer<f32>>,
        labels: Option<PyBuffer<f32>>,
        learning_rate: f32,
    ) -> PyResult<(f32, Bound<'py, PyByteArray>)> {
        let inputs = self.load(py, &weights, &inputs)?;
        let labels = labels.map(|labels| labels.to_vec(py).map(Values::F32)).transpose()?;
        let (data, model) = (Dataset { inputs, labels, weights: None }, &mut self.model);
        let batch_size = data.validate(model.graph(), &self.options).map_err(refused)?;
        let options = FitOptions { learning_rate, batch_size, ..self.options.clone() };
        let step = async {
            let loss = model.fit(&data, &options)?.finish().await?.loss;
            Ok((loss, model.weights().await?))
        };
        let (loss, weights) = py.detach(|| wait(step))?;
        Ok((loss, floats(py, &weights)))
    }
}

impl Engine {
    /// Sets the weights, and names the inputs.
    fn load(
        &mut self,
        py: Python,
        weights: &PyBuffer<f32>,
        inputs: &[PyBuffer<f32>],
    ) -> PyResult<Vec<(String, Values)>> {
        self.model.set_weights(&weights.to_vec(py)?).map_err(refused)?;
        let pairs = self.model.graph().inputs().iter().zip(inputs);
        pairs.map(|(port, all)| Ok((port.name.clone(), Values::F32(all.to_vec(py)?)))).collect()
    }
}
