//! What the TypeScript layer lends the client: leave to train, and a cache of model versions.

use bytes::Bytes;
use covey_shared::training::Training;
use covey_shared::wire::Reply;
use covey_shared::{Digest, ModelInfo};
use js_sys::{Array, Uint8Array};
use wasm_bindgen::prelude::*;

#[wasm_bindgen]
extern "C" {
    /// `Eligibility` in `js/eligibility.ts`.
    #[wasm_bindgen(typescript_type = "object")]
    pub type Eligibility;
    #[wasm_bindgen(method, js_name = hold)]
    async fn js_hold(this: &Eligibility, idle: bool) -> JsValue;
    #[wasm_bindgen(method, js_name = heard)]
    async fn js_heard(this: &Eligibility);
    #[wasm_bindgen(method, js_name = takeTurn)]
    async fn js_take_turn(this: &Eligibility) -> JsValue;
    /// What `take_turn` last gave.
    #[wasm_bindgen(method, js_name = hasTurn)]
    pub(crate) fn has_turn(this: &Eligibility) -> bool;
    /// Whether every other client with this device state is known to be held.
    #[wasm_bindgen(method, js_name = isAlone)]
    pub(crate) fn is_alone(this: &Eligibility) -> bool;

    /// `VersionCache` in `js/cache.ts`, whose methods never reject.
    #[wasm_bindgen(typescript_type = "object")]
    pub type Cache;
    #[wasm_bindgen(method, js_name = blob)]
    async fn js_blob(this: &Cache, digest: String) -> JsValue;
    #[wasm_bindgen(method, js_name = version)]
    async fn js_version(this: &Cache, task: &str, version: Option<u32>, schema: &str) -> JsValue;
    /// Makes this version the schema's, once it has been saved.
    #[wasm_bindgen(method)]
    pub(crate) fn serve(this: &Cache, task: &str, version: u32, schema: &str);
    #[wasm_bindgen(method, getter)]
    pub(crate) fn works(this: &Cache) -> bool;
    #[wasm_bindgen(method, js_name = save)]
    fn js_save(
        this: &Cache,
        task: &str,
        version: u32,
        info: Vec<u8>,
        blobs: Array,
        shards: Array,
        how: &str,
    );
}

impl Eligibility {
    /// Why the client may not train now. `idle` says that it is not admitted to a round.
    pub(crate) async fn hold(&self, idle: bool) -> Option<String> {
        self.js_hold(idle).await.as_string()
    }

    /// Returns once the app has heard the reports so far, and any stop that it made is in effect.
    pub(crate) async fn heard(&self) {
        self.js_heard().await;
    }

    /// Whether no other tab is at this work, apart from any that is frozen.
    pub(crate) async fn take_turn(&self) -> bool {
        self.js_take_turn().await.is_truthy()
    }
}

fn bytes(value: JsValue) -> Option<Vec<u8>> {
    value.dyn_ref().map(Uint8Array::to_vec)
}

impl Cache {
    pub(crate) async fn blob(&self, digest: Digest) -> Option<Bytes> {
        bytes(self.js_blob(digest.to_string()).await).map(Bytes::from)
    }

    /// That version, or else the one that the server last gave for the schema.
    pub(crate) async fn version(
        &self,
        task: &str,
        version: Option<u32>,
        schema: &str,
    ) -> Option<(ModelInfo, Option<Box<Training>>)> {
        match Reply::decode(&bytes(self.js_version(task, version, schema).await)?) {
            Ok(Reply::Model(info, training)) => Some((info, training)),
            _ => None,
        }
    }

    /// `fresh` has the blobs that came from the network, and `shards` the bytes of those that did.
    /// The write goes on in the background.
    pub(crate) fn save(
        &self,
        task: &str,
        (info, training): (&ModelInfo, Option<&Training>),
        fresh: &[(Digest, Bytes)],
        shards: &[(Digest, Option<Bytes>)],
        how: &str,
    ) {
        let pair = |digest: Digest, bytes: Option<&Bytes>| {
            Array::of2(
                &digest.to_string().into(),
                &bytes.map(|bytes| Uint8Array::from(&bytes[..])).into(),
            )
        };
        let blobs =
            [info.graph, info.weights, info.data].into_iter().chain(info.tables).map(|digest| {
                pair(digest, fresh.iter().find(|(each, _)| *each == digest).map(|(_, bytes)| bytes))
            });
        let shards = shards.iter().map(|(digest, bytes)| pair(*digest, bytes.as_ref())).collect();
        let encoded = info.encode(training);
        self.js_save(task, info.version, encoded, blobs.collect(), shards, how);
    }
}
