//! [`Client`] for JavaScript.

use std::rc::Rc;
use std::time::Duration;

use covey_shared::privacy::Demand;
use covey_shared::secagg::Fraction;
use covey_shared::secagg::client::Policy;
use js_sys::Function;
use wasm_bindgen::prelude::*;

use super::model::WasmModel;
use super::{Stop, convert, examples};
use crate::platform::{Cache, Clerk, Gate, Records};
use crate::progress::Reporter;
use crate::train::Page;
use crate::{
    Client, ClientOptions, Error, Evaluation, Progress, TokenSource, TrainOptions, Wanted, train,
};

#[wasm_bindgen]
pub struct WasmClient(Rc<Client>);

#[wasm_bindgen]
impl WasmClient {
    #[wasm_bindgen(constructor)]
    pub fn new(
        server: &str,
        settings: JsValue,
        token: Option<Function>,
        cache: Cache,
        records: Records,
    ) -> Result<Self, Error> {
        let setting = |name| convert::field(&settings, name);
        let default = Policy::default();
        let policy = Policy {
            min_clients: setting("minClients").as_f64().map_or(default.min_clients, |n| n as u32),
            min_collusion: setting("minCollusion")
                .as_f64()
                .and_then(Fraction::new)
                .unwrap_or(default.min_collusion),
            tables: setting("allowTables").is_truthy(),
            shards: setting("allowShardFetch").is_truthy(),
            privacy: setting("maxEpsilon").as_f64().map(Demand::new).map(|default| Demand {
                max_delta: setting("maxDelta").as_f64().unwrap_or(default.max_delta),
                allow_central: setting("allowCentral").is_truthy(),
                ..default
            }),
        };
        let token = token.map(|function| -> TokenSource {
            Box::new(move || {
                let function = function.clone();
                Box::pin(async move {
                    Ok(convert::call(&function).await?.as_string().unwrap_or_default())
                })
            })
        });
        let backend = convert::backend(setting("backend").as_string().as_deref())?;
        let mut client = Client::connect(server, ClientOptions { token, backend, policy })?;
        client.cache = Some(cache);
        Ok(Self(client.with_records(records).into()))
    }

    pub async fn train(
        &self,
        task: String,
        data: Function,
        settings: JsValue,
        gate: Gate,
        stop: Stop,
        on_progress: Function,
    ) -> Result<JsValue, Error> {
        let number = |name| convert::field(&settings, name).as_f64();
        let flag = |name| convert::field(&settings, name).is_truthy();
        let version = number("version").map(|version| version as u32);
        let options = TrainOptions {
            evaluate: (convert::field(&settings, "work") == "evaluate")
                .then(|| Evaluation { version, is_device: flag("exclusive") }),
            rounds: number("rounds").map(|rounds| rounds as u32),
            max_wait: number("maxWait").map(|millis| Duration::from_micros((millis * 1e3) as u64)),
            schema: convert::field(&settings, "schema").as_string(),
            preview: number("preview").map(|count| count as usize),
            ..TrainOptions::default()
        };
        let callback = convert::progress_callback(&on_progress);
        let reporter = &Reporter::new(&callback);
        let source = |wanted: Wanted| async move {
            let (data, rows) =
                examples::read(&data, &wanted.graph, &wanted.data, Some(&wanted.options)).await?;
            if rows > 0 {
                reporter.tell(Progress::Skipped { rows });
            }
            Ok(data)
        };
        let clerk: Clerk = convert::field(&settings, "clerk").unchecked_into();
        let clerk = Some(&clerk).filter(|clerk| clerk.is_truthy());
        let page = Page { gate: &gate, clerk, is_device: flag("exclusive") };
        let result =
            train::run(&self.0, &task, source, &options, Some(page), stop.0, reporter).await?;
        Ok(convert::object(&[
            ("rounds", result.rounds.into()),
            ("reason", result.reason.into()),
            ("version", result.version.into()),
        ]))
    }

    pub async fn status(&self, task: String) -> Result<String, Error> {
        self.0.status(&task).await
    }

    pub async fn model(&self, task: String, version: Option<u32>) -> Result<WasmModel, Error> {
        self.0.model(&task, version).await.map(|shared| WasmModel::shared(shared, &self.0))
    }
}
