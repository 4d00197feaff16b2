//! [`Client`] for JavaScript.

use std::rc::Rc;
use std::time::Duration;

use covey_model::data::Counts;
use covey_shared::policy::PolicyOptions;
use covey_shared::secagg::Fraction;
use js_sys::Function;
use wasm_bindgen::prelude::*;

use super::model::WasmModel;
use super::{Stop, convert, examples};
use crate::platform::{Cache, DeviceState, Eligibility, StatisticsEncoder, within};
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
        device_state: DeviceState,
    ) -> Result<Self, Error> {
        let setting = |name| convert::field(&settings, name);
        let (number, flag) = (|name| setting(name).as_f64(), |name| setting(name).is_truthy());
        let policy = PolicyOptions {
            min_clients: number("minClients").map(|clients| clients as u32),
            min_collusion: number("minCollusion").and_then(Fraction::new),
            max_epsilon: number("maxEpsilon"),
            max_delta: number("maxDelta"),
            allow_exact: flag("allowExact"),
            allow_central: flag("allowCentral"),
            allow_http: flag("allowHttp"),
            allow_tables: flag("allowTables"),
            allow_shard_fetch: flag("allowShardFetch"),
            allow_strings: flag("allowStrings"),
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
        Ok(Self(client.with_device_state(device_state).into()))
    }

    pub async fn train(
        &self,
        task: String,
        data: Function,
        settings: JsValue,
        eligibility: Eligibility,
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
            outlasts_pause: number("rounds").is_none(),
            max_wait: number("maxWait").map(|millis| Duration::from_micros((millis * 1e3) as u64)),
            schema: convert::field(&settings, "schema").as_string(),
            preview: number("preview").map(|count| count as usize),
            ..TrainOptions::default()
        };
        let callback = convert::progress_callback(&on_progress);
        let reporter = &Reporter::new(&callback);
        let source = |wanted: Wanted| async move {
            let (data, Counts { skipped, filled, unlisted }) =
                examples::read(&data, &wanted.graph, &wanted.data, Some(&wanted.options)).await?;
            if skipped > 0 {
                reporter.tell(Progress::Skipped { rows: skipped });
            }
            if filled + unlisted > 0 {
                reporter.tell(Progress::Replaced { filled, unlisted });
            }
            Ok(data)
        };
        let encoder: StatisticsEncoder = convert::field(&settings, "encoder").unchecked_into();
        let encoder = Some(&encoder).filter(|encoder| encoder.is_truthy());
        let page = Page { eligibility: &eligibility, encoder, is_device: flag("exclusive") };
        let result =
            train::run(&self.0, &task, source, &options, Some(page), stop.0, reporter).await?;
        Ok(convert::object(&[
            ("rounds", result.rounds.into()),
            ("reason", result.reason.into()),
            ("version", result.version.into()),
        ]))
    }

    /// Gives up after `limit` milliseconds.
    pub async fn authenticate(&self, limit: u32) -> Result<(), Error> {
        let limit = Some(Duration::from_millis(limit.into()));
        within(limit, self.0.authenticate()).await.unwrap_or(Ok(()))
    }

    pub async fn status(&self, task: String) -> Result<String, Error> {
        self.0.status(&task).await
    }

    pub async fn model(
        &self,
        task: String,
        version: Option<u32>,
        schema: Option<String>,
    ) -> Result<WasmModel, Error> {
        let shared = self.0.model(&task, version, schema.as_deref()).await;
        shared.map(|shared| WasmModel::shared(shared, &self.0))
    }
}
