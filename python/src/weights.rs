//! Moves a version's weights into the user's model and out again, through `covey._model.Binding`.

use std::collections::HashSet;
use std::sync::Arc;

use covey_client::{DeviceState, Error, Version};
use covey_engine::{Graph, StateTensor, StateValues};
use covey_model::state_dict;
use covey_shared::{Digest, ModelInfo};
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::caller::Caller;

/// A name without what `torch.compile` and `DistributedDataParallel` put into it.
#[pyfunction]
pub fn unwrapped(name: &str) -> String {
    state_dict::unwrapped(name)
}

pub fn model_error(error: impl Into<covey_model::Error>) -> Error {
    let error = error.into();
    Error::Model { code: error.code().into(), message: error.to_string() }
}

pub struct Binding {
    caller: Caller,
    pub object: Arc<Py<PyAny>>,
    /// The one whose tensors the object has been told of.
    graph: Option<(Digest, Graph)>,
}

impl Binding {
    pub fn new(caller: Caller, object: Arc<Py<PyAny>>) -> Self {
        Self { caller, object, graph: None }
    }

    pub fn has_graph(&self, info: &ModelInfo) -> bool {
        self.graph.as_ref().is_some_and(|(digest, _)| *digest == info.graph)
    }

    pub fn graph(&self) -> &Graph {
        &self.graph.as_ref().expect("`load` comes first").1
    }

    /// Gives the weights as the model then holds them, which may be in fewer bits. This device's
    /// local parameters are among them.
    pub async fn load(
        &mut self,
        device_state: &DeviceState,
        task: &str,
        version: &Version,
    ) -> Result<Vec<f32>, Error> {
        if !self.has_graph(&version.info) {
            self.graph = None;
            self.graph = Some((version.info.graph, self.describe(version).await?));
        }
        let (graph, object) = (self.graph().clone(), self.object.clone());
        let mut weights =
            covey_sdk::local::add(device_state, task, &graph, version.weights()).await?;
        if weights.len() != graph.parameter_count() {
            return Err(Error::Protocol("its weights do not fit its graph".into()));
        }
        let load = move |py: Python| {
            // Unlike a bytearray, a large array gets huge pages.
            let flat = py.import("numpy")?.call_method1("empty", (weights.len(), "float32"))?;
            PyBuffer::get(&flat)?.copy_from_slice(py, &weights)?;
            let is_rounded = object.call_method1(py, "load", (flat,))?.is_truthy(py)?;
            if is_rounded {
                read(object.bind(py), &graph, &mut weights)?;
            }
            Ok(weights)
        };
        self.caller.call(load).await
    }

    async fn describe(&self, version: &Version) -> Result<Graph, Error> {
        let graph = Graph::from_bytes(version.graph.as_deref().unwrap_or_default());
        let graph = graph.and_then(Graph::with_local).map_err(model_error)?;
        if version.info.tables.is_some() || !graph.tables().is_empty() {
            let message =
                "the task has embedding tables, which only pages and `covey join` can use";
            return Err(Error::Model { code: "invalid-model".into(), message: message.into() });
        }
        let state = graph.state(graph.initial_weights()).map_err(model_error)?;
        let object = self.object.clone();
        let describe = move |py: Python| {
            let frozen: HashSet<_> = graph.frozen().into_iter().map(|(name, _)| name).collect();
            let describe = |StateTensor { name, shape, values, parameter }| {
                let values = parameter.is_none().then(|| typed_bytes(py, &values)).transpose()?;
                let is_buffer = parameter.is_none() && !frozen.contains(&name);
                Ok((name, shape, parameter, values, is_buffer))
            };
            let tensors = state.into_iter().map(describe).collect::<PyResult<Vec<_>>>()?;
            let starts = Vec::from_iter(graph.parameters().iter().map(|each| each.range.start));
            let (order, can_run) = (graph.order(), graph.can_run());
            object.call_method1(py, "describe", (tensors, starts, order, can_run))?;
            Ok(graph)
        };
        self.caller.call(describe).await
    }
}

/// Copies the model's values of the graph's parameters.
pub fn read(binding: &Bound<PyAny>, graph: &Graph, weights: &mut [f32]) -> PyResult<()> {
    for (at, parameter) in graph.parameters().iter().enumerate() {
        let values: PyBuffer<f32> = binding.call_method1("read", (at,))?.extract()?;
        values.copy_to_slice(binding.py(), &mut weights[parameter.range.clone()])?;
    }
    Ok(())
}

/// With NumPy's name for their type.
fn typed_bytes<'py>(
    py: Python<'py>,
    values: &StateValues,
) -> PyResult<(Bound<'py, PyByteArray>, &'static str)> {
    Ok(match values {
        StateValues::F32(values) => (to_bytes(py, values, f32::to_ne_bytes)?, "float32"),
        StateValues::F64(values) => (to_bytes(py, values, f64::to_ne_bytes)?, "float64"),
        StateValues::I64(values) => (to_bytes(py, values, i64::to_ne_bytes)?, "int64"),
        StateValues::Bool(values) => (to_bytes(py, values, |value| [value.into()])?, "bool"),
    })
}

fn to_bytes<'py, T: Copy, const N: usize>(
    py: Python<'py>,
    values: &[T],
    write: impl Fn(T) -> [u8; N],
) -> PyResult<Bound<'py, PyByteArray>> {
    PyByteArray::new_with(py, N * values.len(), |bytes| {
        let pairs = bytes.as_chunks_mut().0.iter_mut().zip(values);
        pairs.for_each(|(bytes, &value)| *bytes = write(value));
        Ok(())
    })
}
