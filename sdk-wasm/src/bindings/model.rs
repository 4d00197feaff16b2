//! [`Model`] for JavaScript.

use covey_engine::{FitOptions, Graph, Model, Port};
use futures_util::future::Abortable;
use js_sys::{Array, Float32Array, Function};
use rand::RngExt;
use serde::{Deserialize, Serialize};
use wasm_bindgen::prelude::*;

use super::{Stop, convert};
use crate::fit::{bind_inputs, fit};
use crate::progress::backend_name;
use crate::{Error, SharedModel, platform};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct FitSettings {
    loss: Option<String>,
    optimizer: Option<String>,
    learning_rate: Option<f32>,
    epochs: Option<u32>,
    batch_size: Option<usize>,
    shuffle: Option<bool>,
    max_steps: Option<u64>,
    seed: Option<u64>,
}

#[derive(Serialize)]
struct FitSummary {
    steps: u64,
    examples: u64,
    loss: f32,
    accuracy: f32,
}

#[derive(Serialize)]
struct Description<'a> {
    backend: &'static str,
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
    model: Model,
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
            Model::new(Graph::from_onnx(&onnx)?, convert::backend(backend.as_deref())?).await?;
        Ok(Self { model, version: None, classes: Vec::new() })
    }

    pub fn describe(&self) -> JsValue {
        let graph = self.model.graph();
        convert::to_js(&Description {
            backend: backend_name(self.model.backend()),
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
        stop: Stop,
        on_progress: Function,
    ) -> Result<JsValue, Error> {
        let settings: FitSettings = convert::options(settings)?;
        let default = FitOptions::default();
        let options = FitOptions {
            loss: settings.loss.map_or(Ok(default.loss), |name| name.parse())?,
            optimizer: settings.optimizer.map_or(Ok(default.optimizer), |name| name.parse())?,
            learning_rate: settings.learning_rate.unwrap_or(default.learning_rate),
            epochs: settings.epochs.unwrap_or(default.epochs),
            batch_size: settings.batch_size.unwrap_or(default.batch_size),
            shuffle: settings.shuffle.unwrap_or(default.shuffle),
            max_steps: settings.max_steps,
            seed: settings.seed.unwrap_or(platform::fast_rng()?.random()),
        };
        let mut data = convert::dataset(&data);
        bind_inputs(self.model.graph(), &mut data.inputs)?;
        let on_progress = &mut convert::progress_callback(&on_progress);
        let run = Abortable::new(fit(&mut self.model, &data, &options, on_progress), stop.0);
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
        Ok(self.model.predict(&inputs, output.as_deref()).await?)
    }

    /// As `[name, values]` pairs.
    pub async fn weights(&mut self) -> Result<Array, Error> {
        let weights = self.model.weights().await?;
        let parameters = self.model.graph().parameters().iter();
        let pair =
            |name: &str, values: &[f32]| Array::of2(&name.into(), &Float32Array::from(values));
        Ok(parameters
            .map(|parameter| pair(&parameter.name, &weights[parameter.range.clone()]))
            .collect())
    }
}
