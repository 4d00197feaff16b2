//! What a JavaScript client must not lose of a task, which the TypeScript layer stores.

use js_sys::{Array, Uint8Array};
use wasm_bindgen::prelude::*;

use crate::error::Error;

#[wasm_bindgen]
extern "C" {
    /// `DeviceState` in `js/device-state.ts`.
    #[wasm_bindgen(typescript_type = "object")]
    #[derive(Default)]
    pub type DeviceState;
    #[wasm_bindgen(method, catch, js_name = read)]
    async fn js_read(this: &DeviceState, task: &str, kind: &str) -> Result<JsValue, JsValue>;
    #[wasm_bindgen(method, catch, js_name = write)]
    async fn js_write(
        this: &DeviceState,
        task: &str,
        kind: &str,
        bytes: Vec<u8>,
    ) -> Result<JsValue, JsValue>;
    #[wasm_bindgen(method, catch, js_name = ledger)]
    async fn js_ledger(
        this: &DeviceState,
        task: &str,
        kind: &str,
        entry: Vec<u8>,
    ) -> Result<JsValue, JsValue>;
    #[wasm_bindgen(method, catch, js_name = unsent)]
    async fn js_unsent(this: &DeviceState) -> Result<JsValue, JsValue>;
}

impl DeviceState {
    pub async fn read(&self, task: &str, kind: &str) -> Result<Option<Vec<u8>>, Error> {
        Ok(self.js_read(task, kind).await?.dyn_ref().map(Uint8Array::to_vec))
    }

    pub(crate) async fn write(&self, task: &str, kind: &str, bytes: Vec<u8>) -> Result<(), Error> {
        self.js_write(task, kind, bytes).await.map(drop).map_err(Error::from)
    }

    pub(crate) async fn unsent(&self) -> Vec<String> {
        let Ok(kinds) = self.js_unsent().await else { return Vec::new() };
        kinds.unchecked_into::<Array>().iter().filter_map(|kind| kind.as_string()).collect()
    }

    pub(crate) async fn ledger(
        &self,
        task: &str,
        kind: &str,
        entry: Vec<u8>,
    ) -> Result<Vec<u8>, Error> {
        Ok(Uint8Array::from(self.js_ledger(task, kind, entry).await?).to_vec())
    }
}
