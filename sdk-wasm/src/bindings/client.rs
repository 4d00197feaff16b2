//! [`Client`] for JavaScript.

use std::time::Duration;

use covey_shared::secagg::Fraction;
use covey_shared::secagg::client::Policy;
use js_sys::Function;
use serde::Deserialize;
use wasm_bindgen::prelude::*;

use super::model::WasmModel;
use super::{Stop, convert};
use crate::{Client, ClientOptions, Error, TokenSource, TrainOptions};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ConnectSettings {
    backend: Option<String>,
    min_clients: Option<u32>,
    min_collusion: Option<f64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TrainSettings {
    rounds: Option<u32>,
    max_wait: Option<f64>,
    schema: Option<String>,
}

#[wasm_bindgen]
pub struct WasmClient(Client);

#[wasm_bindgen]
impl WasmClient {
    #[wasm_bindgen(constructor)]
    pub fn new(server: &str, settings: JsValue, token: Option<Function>) -> Result<Self, Error> {
        let settings: ConnectSettings = convert::options(settings)?;
        let default = Policy::default();
        let policy = Policy {
            min_clients: settings.min_clients.unwrap_or(default.min_clients),
            min_collusion: settings
                .min_collusion
                .and_then(Fraction::new)
                .unwrap_or(default.min_collusion),
        };
        let token = token.map(|function| -> TokenSource {
            Box::new(move || {
                let function = function.clone();
                Box::pin(async move {
                    Ok(convert::call(&function).await?.as_string().unwrap_or_default())
                })
            })
        });
        let backend = convert::backend(settings.backend.as_deref())?;
        Client::connect(server, ClientOptions { token, backend, policy }).map(Self)
    }

    pub async fn train(
        &self,
        task: String,
        data: Function,
        settings: JsValue,
        stop: Stop,
        on_progress: Function,
    ) -> Result<JsValue, Error> {
        let TrainSettings { rounds, max_wait, schema } = convert::options(settings)?;
        let max_wait = max_wait.and_then(|millis| Duration::try_from_secs_f64(millis / 1e3).ok());
        let options = TrainOptions { rounds, max_wait, schema, ..TrainOptions::default() };
        let data = async { Ok(convert::dataset(&convert::call(&data).await?)) };
        let result = self
            .0
            .train(&task, data, &options, stop.0, convert::progress_callback(&on_progress))
            .await?;
        Ok(convert::to_js(&result))
    }

    pub async fn model(&self, task: String, version: Option<u32>) -> Result<WasmModel, Error> {
        self.0.model(&task, version).await.map(WasmModel::from)
    }
}
