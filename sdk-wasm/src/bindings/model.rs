//! [`LocalModel`] for JavaScript.

use std::any::Any;
use std::rc::Rc;

use bytes::Bytes;
use covey_client::platform::{System, fast_rng, js};
use covey_client::{Client, Error as ClientError, Reporter};
use covey_engine::{Graph, Port, StateValues};
use covey_model::{LocalModel, backend_name, bind_inputs, data, fit_options};
use covey_shared::training::Training;
use covey_shared::weights;
use futures_util::future::Abortable;
use js_sys::{Array, Float32Array, Function, Uint8Array};
use rand::RngExt;
use wasm_bindgen::prelude::*;
use wasm_split_helpers::wasm_split;

use super::parts::Entered;
use super::stop::Stop;
use super::{convert, examples};
use crate::error::Error;
use crate::shared_model::{SharedModel, TaskTables};
use crate::trainer;

fn describe_ports(ports: &[Port]) -> JsValue {
    js::list(ports.iter().map(|port| {
        let shape = js::list(port.row_shape.iter().copied());
        js::object(&[("name", port.name.as_str().into()), ("shape", shape)])
    }))
}

/// A [`Model`]. Its type is hidden, or the core would have the code to drop it.
#[wasm_bindgen]
pub struct WasmModel(Box<dyn Any>);

#[wasm_bindgen]
impl WasmModel {
    pub async fn load(onnx: Vec<u8>, backend: Option<String>) -> Result<WasmModel, Error> {
        load(onnx, backend).await?.await
    }

    pub async fn assemble(parts: JsValue, backend: Option<String>) -> Result<WasmModel, Error> {
        assemble(parts, backend).await?.await
    }
}

#[wasm_split(onnx, fallible)]
fn load(onnx: Vec<u8>, backend: Option<String>) -> Entered<'static, WasmModel> {
    Ok(Box::pin(Model::load(onnx, backend)))
}

#[wasm_split(training, fallible)]
fn assemble(parts: JsValue, backend: Option<String>) -> Entered<'static, WasmModel> {
    Ok(Box::pin(Model::assemble(parts, backend)))
}

/// Exports methods of [`Model`], each of which runs in the part that is named before it.
macro_rules! export {
    ($($part:ident: $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        #[wasm_bindgen]
        impl WasmModel {
            pub async fn $name(&mut self, $($argument: $type),*) -> Result<$output, Error> {
                $name(self, $($argument),*).await?.await
            }
        }

        #[wasm_split($part, fallible)]
        fn $name(this: &mut WasmModel, $($argument: $type),*) -> Entered<'_, $output> {
            let model: &mut Model = this.0.downcast_mut().expect("it holds nothing else");
            Ok(Box::pin(model.$name($($argument),*)))
        }
    )*};
}

export! {
    model: describe() -> JsValue;
    model: backend() -> String;
    model: predict(feed: Function, output: Option<String>) -> Vec<f32>;
    model: weights() -> Array;
    training: parts() -> JsValue;
    training: export() -> Vec<u8>;
    training: training() -> Option<String>;
    training: fit(feed: Function, settings: String, seed: Option<u32>, stop: Stop, report: Function) -> JsValue;
}

struct Model {
    model: LocalModel,
    version: Option<u32>,
    /// The task's `[data]`, as JSON.
    data: Bytes,
    /// The task's `[train]`.
    training: Option<Training>,
    /// With the client that fetches their shards.
    tables: Option<(Rc<Client>, TaskTables)>,
}

impl WasmModel {
    pub(super) fn shared(
        SharedModel { model, version, data, training, tables }: SharedModel,
        client: &Rc<Client>,
    ) -> Self {
        let tables = tables.map(|tables| (client.clone(), tables));
        Self(Box::new(Model { model, version: Some(version), data, training, tables }))
    }
}

impl Model {
    fn need_no_tables(&self) -> Result<(), Error> {
        let fault = "a model with tables only predicts: its rows are the server's, and `client.model` caches them";
        if self.tables.is_none() {
            Ok(())
        } else {
            Err(ClientError::InvalidOptions(fault.into()).into())
        }
    }

    async fn load(onnx: Vec<u8>, backend: Option<String>) -> Result<WasmModel, Error> {
        let model =
            LocalModel::new(Graph::from_onnx(&onnx)?, convert::backend(backend.as_deref())?)
                .await?;
        let (table, version) = data::from_onnx(model.graph());
        let training = data::training_of(model.graph())?;
        let data = Bytes::copy_from_slice(table);
        Ok(WasmModel(Box::new(Self { model, version, data, training, tables: None })))
    }

    /// Reads what [`Self::parts`] gave, and the browser has stored since.
    async fn assemble(parts: JsValue, backend: Option<String>) -> Result<WasmModel, Error> {
        let damaged = |cause: &dyn std::fmt::Display| {
            Error(ClientError::Storage(format!("the kept model is damaged: {cause}")))
        };
        let part = |name| {
            let bytes = js::field(&parts, name).dyn_ref().map(Uint8Array::to_vec);
            bytes.ok_or_else(|| damaged(&format_args!("it lacks its {name}")))
        };
        let graph = Graph::from_bytes(&part("graph")?).map_err(|error| damaged(&error))?;
        let weights = weights::from_bytes(&part("weights")?);
        if weights.len() != graph.parameter_count() {
            return Err(damaged(&"its weights do not fit its graph"));
        }
        let mut model = LocalModel::new(graph, convert::backend(backend.as_deref())?).await?;
        model.set_weights(&weights).await?;
        let version = js::field(&parts, "version").as_f64().map(|version| version as u32);
        let training = js::field(&parts, "training").as_string();
        let training = training.as_deref().map(Training::from_json).transpose();
        let training = training.map_err(|error| damaged(&error))?;
        let data = part("data")?.into();
        Ok(WasmModel(Box::new(Self { model, version, data, training, tables: None })))
    }

    /// Unlike an ONNX file, they tell which tensors are frozen.
    async fn parts(&mut self) -> Result<JsValue, Error> {
        self.need_no_tables()?;
        let bytes = |bytes: &[u8]| Uint8Array::from(bytes).into();
        Ok(js::object(&[
            ("weights", bytes(&weights::to_bytes(&self.model.weights().await?))),
            ("graph", bytes(&self.model.graph().to_bytes())),
            ("data", bytes(&self.data)),
            ("training", self.training().await?.into()),
            ("version", self.version.into()),
        ]))
    }

    async fn export(&mut self) -> Result<Vec<u8>, Error> {
        self.need_no_tables()?;
        let weights = self.model.weights().await?;
        let (graph, mut training) = (self.model.graph(), self.training.clone());
        // Nothing in a file is frozen, so its `[train]` says what `fit` is to train.
        if let Some(training) = training.as_mut().filter(|_| !graph.frozen().is_empty()) {
            training.trainable = graph.parameters().iter().map(|one| one.name.clone()).collect();
        }
        Ok(data::to_onnx(graph, &weights, &self.data, training.as_ref(), self.version)?)
    }

    /// The task's `[train]`, as JSON.
    async fn training(&self) -> Result<Option<String>, Error> {
        Ok(self.training.as_ref().map(Training::to_json))
    }

    async fn backend(&self) -> Result<String, Error> {
        let served = self.tables.as_ref().and_then(|(_, tables)| tables.rows.sized.as_ref());
        Ok(backend_name(served.map_or(&self.model, |(model, _)| model).backend()).into())
    }

    async fn describe(&self) -> Result<JsValue, Error> {
        let graph = self.model.graph();
        let classes = data::parse(&self.data).ok().and_then(|data| data.classes).map(js::list);
        Ok(js::object(&[
            ("inputs", describe_ports(graph.inputs())),
            ("outputs", describe_ports(graph.outputs())),
            ("version", self.version.into()),
            ("classes", classes.into()),
        ]))
    }

    async fn fit(
        &mut self,
        feed: Function,
        settings: String,
        seed: Option<u32>,
        stop: Stop,
        on_progress: Function,
    ) -> Result<JsValue, Error> {
        self.need_no_tables()?;
        let seed = seed.map_or(fast_rng(&System)?.random(), u64::from);
        let training = Training::from_json(&settings)
            .map_err(|error| ClientError::InvalidOptions(error.to_string()))?;
        let options = fit_options(&training, seed)?;
        let callback = convert::progress_callback(&on_progress);
        let reporter = Reporter::new(&System, &callback);
        let run = async {
            let (mut data, counts) =
                examples::read(&feed, self.model.graph(), &self.data, Some(&options)).await?;
            bind_inputs(self.model.graph(), &mut data.inputs)?;
            let done = trainer::fit(&mut self.model, &data, &options, &reporter).await?;
            Ok::<_, Error>((done, counts))
        };
        let (done, counts) =
            Abortable::new(run, stop.0).await.map_err(|_| ClientError::Aborted)??;
        Ok(js::object(&[
            ("steps", convert::count(done.steps)),
            ("examples", convert::count(done.examples)),
            ("skipped", counts.skipped.into()),
            ("filled", counts.filled.into()),
            ("unlisted", counts.unlisted.into()),
            ("loss", done.loss.into()),
            ("accuracy", done.accuracy.into()),
        ]))
    }

    async fn predict(&mut self, feed: Function, output: Option<String>) -> Result<Vec<f32>, Error> {
        let mut inputs =
            examples::read(&feed, self.model.graph(), &self.data, None).await?.0.inputs;
        bind_inputs(self.model.graph(), &mut inputs)?;
        let model = match &mut self.tables {
            Some((client, tables)) => tables.serve(client, &mut self.model, &mut inputs).await?,
            None => &mut self.model,
        };
        Ok(model.predict(&inputs, output.as_deref()).await?)
    }

    /// The trained and the frozen parameters, as `[name, values]` pairs.
    async fn weights(&mut self) -> Result<Array, Error> {
        let weights = self.model.weights().await?;
        let graph = self.model.graph();
        let pair =
            |name: &str, values: &[f32]| Array::of2(&name.into(), &Float32Array::from(values));
        let trained =
            graph.parameters().iter().map(|each| pair(&each.name, &weights[each.range.clone()]));
        let (mut frozen, tables) = (graph.frozen(), graph.tables());
        frozen.retain(|(name, _)| tables.iter().all(|table| table.name != *name));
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
