//! [`Client`] for JavaScript.

use std::any::Any;
use std::cell::OnceCell;
use std::rc::Rc;
use std::time::Duration;

use covey_client::platform::{System, js, within};
use covey_client::{CacheStore, Client, ClientOptions, DeviceState, TokenSource, Version};
use covey_engine::Backend;
use covey_shared::batch::HelperKey;
use covey_shared::policy::PolicyOptions;
use covey_shared::secagg::Fraction;
use js_sys::{Function, Uint8Array};
use wasm_bindgen::prelude::*;
use wasm_split_helpers::wasm_split;

use super::convert;
use super::model::WasmModel;
use super::parts::Entered;
use super::stop::Stop;
use crate::error::Error;
use crate::shared_model::SharedModel;

#[wasm_bindgen]
pub struct WasmClient {
    pub(super) client: Rc<Client>,
    pub(super) backend: Backend,
    /// An [`Engine`](crate::Engine). Its type is hidden, or the core would have the code to drop it.
    pub(super) engine: OnceCell<Box<dyn Any>>,
}

#[wasm_bindgen]
impl WasmClient {
    #[wasm_bindgen(constructor)]
    pub fn new(
        server: &str,
        settings: JsValue,
        token: Option<Function>,
        cache: Option<CacheStore>,
        device_state: DeviceState,
    ) -> Result<Self, Error> {
        let setting = |name| js::field(&settings, name);
        let (number, flag) = (|name| setting(name).as_f64(), |name| setting(name).is_truthy());
        let helpers = setting("helpers").unchecked_into::<Uint8Array>().to_vec();
        let policy = PolicyOptions {
            helpers: helpers.as_chunks().0.iter().copied().map(HelperKey).collect(),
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
        let shard_bytes = number("tableCacheBytes").map(|bytes| bytes as usize);
        let client = client.with_cache(cache, shard_bytes).with_device_state(device_state).into();
        Ok(Self { client, backend, engine: OnceCell::new() })
    }

    /// Gives up after `limit` milliseconds.
    pub async fn authenticate(&self, limit: u32) -> Result<(), Error> {
        let limit = Some(Duration::from_millis(limit.into()));
        Ok(within(&System, limit, self.client.authenticate()).await.unwrap_or(Ok(()))?)
    }

    pub async fn resend(&self, stop: Stop) -> Result<(), Error> {
        Ok(self.client.resend(stop.0).await?)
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
        download(self, &task, version, schema.as_deref()).await?.await
    }
}

/// As [`SharedModel::download`], but the engine's code may still be on its way meanwhile.
#[wasm_split(download, fallible)]
fn download<'a>(
    this: &'a WasmClient,
    task: &'a str,
    version: Option<u32>,
    schema: Option<&'a str>,
) -> Entered<'a, WasmModel> {
    Ok(Box::pin(async move {
        let load = async |version: &Version| Ok(new_model(this, task, version).await?.await?);
        let (model, shards) = this.client.downloader(task).model(version, schema, load).await?;
        Ok(WasmModel::shared(model.with_shards(task, shards, this.backend), &this.client))
    }))
}

#[wasm_split(model, fallible)]
fn new_model<'a>(
    this: &'a WasmClient,
    task: &'a str,
    version: &'a Version,
) -> Entered<'a, SharedModel> {
    Ok(Box::pin(SharedModel::new(&this.client, this.backend, task, version)))
}
