//! [`LocalModel`] for JavaScript.

use covey_engine::{Graph, Port, StateValues};
use futures_util::future::Abortable;
use js_sys::{Array, Float32Array, Function};
use rand::RngExt;
use serde::Serialize;
use wasm_bindgen::prelude::*;

use super::{Stop, convert};
use crate::model::{LocalModel, bind_inputs, fit_options};
use crate::progress::backend_name;
use crate::{Error, SharedModel, platform};

#[derive(Serialize)]
struct FitSummary {
    steps: u64,
    examples: u64,
    loss: f32,
    accuracy: Option<f32>,
}

#[derive(Serialize)]
struct Description<'a> {
    inputs: Vec<PortDescription<'a>>,
    outputs: Vec<PortDescription<'a>>,
    version: Option<u32>,
    classes: Option<&'a [String]>,
}

#[derive(Serialize)]
struct PortDescription<'a> {
    name: &'a str,
    shape: &'a [usize],
}

fn describe_ports(ports: &[Port]) -> Vec<PortDescription<'_>> {
    ports.iter().map(|port| PortDescription { name: &port.name, shape: &port.row_shape }).collect()
}

#[wasm_bindgen]
pub struct WasmModel {
    model: LocalModel,
    version: Option<u32>,
    classes: Vec<String>,
}

impl From<SharedModel> for WasmModel {
    fn from(shared: SharedModel) -> Self {
        Self { model: shared.model, version: Some(shared.version), classes: shared.classes }
    }
}

#[wasm_bindgen]
impl WasmModel {
    pub async fn load(onnx: Vec<u8>, backend: Option<String>) -> Result<WasmModel, Error> {
        let model =
            LocalModel::new(Graph::from_onnx(&onnx)?, convert::backend(backend.as_deref())?)
                .await?;
        Ok(Self { model, version: None, classes: Vec::new() })
    }

    pub fn backend(&self) -> String {
        backend_name(self.model.backend()).into()
    }

    pub fn describe(&self) -> JsValue {
        let graph = self.model.graph();
        convert::to_js(&Description {
            inputs: describe_ports(graph.inputs()),
            outputs: describe_ports(graph.outputs()),
            version: self.version,
            classes: Some(self.classes.as_slice()).filter(|classes| !classes.is_empty()),
        })
    }

    pub async fn fit(
        &mut self,
        data: JsValue,
        settings: JsValue,
        seed: Option<u32>,
        stop: Stop,
        on_progress: Function,
    ) -> Result<JsValue, Error> {
        let seed = seed.map_or(platform::fast_rng()?.random(), u64::from);
        let options = fit_options(&convert::options(settings)?, seed)?;
        let mut data = convert::dataset(&data);
        bind_inputs(self.model.graph(), &mut data.inputs)?;
        let on_progress = &mut convert::progress_callback(&on_progress);
        let run = Abortable::new(self.model.fit(&data, &options, on_progress), stop.0);
        let done = run.await.map_err(|_| Error::Aborted)??;
        let summary = FitSummary {
            steps: done.steps,
            examples: done.examples,
            loss: done.loss,
            accuracy: done.accuracy,
        };
        Ok(convert::to_js(&summary))
    }

    pub async fn predict(
        &mut self,
        inputs: JsValue,
        output: Option<String>,
    ) -> Result<Vec<f32>, Error> {
        let mut inputs = convert::inputs(&inputs);
        bind_inputs(self.model.graph(), &mut inputs)?;
        self.model.predict(&inputs, output.as_deref()).await
    }

    /// The trained and the frozen parameters, as `[name, values]` pairs.
    pub async fn weights(&mut self) -> Result<Array, Error> {
        let weights = self.model.weights().await?;
        let graph = self.model.graph();
        let pair =
            |name: &str, values: &[f32]| Array::of2(&name.into(), &Float32Array::from(values));
        let trained =
            graph.parameters().iter().map(|each| pair(&each.name, &weights[each.range.clone()]));
        let frozen = graph.frozen();
        let state = if frozen.is_empty() { Vec::new() } else { graph.state(&weights)? };
        let frozen = state.iter().filter_map(|tensor| match &tensor.values {
            StateValues::F32(values) if frozen.iter().any(|(name, _)| *name == tensor.name) => {
                Some(pair(&tensor.name, values))
            }
            _ => None,
        });
        Ok(frozen.chain(trained).collect())
    }
}
