//! [`Client`] for JavaScript.

use std::rc::Rc;
use std::time::Duration;

use covey_client::platform::{Cache, System, within};
use covey_client::{Client, ClientOptions, DeviceState, TokenSource};
use covey_shared::policy::PolicyOptions;
use covey_shared::secagg::Fraction;
use js_sys::Function;
use wasm_bindgen::prelude::*;

use super::convert;
use super::model::WasmModel;
use crate::error::Error;
use crate::shared_model::SharedModel;
use crate::trainer::Engine;

#[wasm_bindgen]
pub struct WasmClient {
    pub(super) client: Rc<Client>,
    pub(super) engine: Engine,
}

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
        let client = Client::connect(server, ClientOptions { token, policy })?;
        let client = client.with_cache(cache).with_device_state(device_state).into();
        Ok(Self { client, engine: Engine::new(backend) })
    }

    /// Gives up after `limit` milliseconds.
    pub async fn authenticate(&self, limit: u32) -> Result<(), Error> {
        let limit = Some(Duration::from_millis(limit.into()));
        Ok(within(&System, limit, self.client.authenticate()).await.unwrap_or(Ok(()))?)
    }

    pub async fn status(&self, task: String) -> Result<String, Error> {
        Ok(self.client.status(&task).await?)
    }

    pub async fn model(
        &self,
        task: String,
        version: Option<u32>,
        schema: Option<String>,
    ) -> Result<WasmModel, Error> {
        let shared = SharedModel::download(
            &self.client,
            self.engine.backend,
            &task,
            version,
            schema.as_deref(),
        );
        Ok(WasmModel::shared(shared.await?, &self.client))
    }
}
