//! A browser's cache, which `js/cache.ts` keeps in IndexedDB.

use bytes::Bytes;
use covey_shared::Digest;
use js_sys::{Array, Date, Object, Reflect, Uint8Array};
use wasm_bindgen::prelude::*;

use super::index::{Change, Entry, Sizes};
use crate::platform::js::{field, list, object, set};

#[wasm_bindgen]
extern "C" {
    /// `CacheStore` in `js/cache.ts`, whose methods never reject.
    #[wasm_bindgen(typescript_type = "object")]
    pub type CacheStore;
    #[wasm_bindgen(method, js_name = blob)]
    async fn js_blob(this: &CacheStore, digest: String) -> JsValue;
    #[wasm_bindgen(method, js_name = entries)]
    async fn js_entries(this: &CacheStore) -> JsValue;
    #[wasm_bindgen(method, js_name = save)]
    fn js_save(this: &CacheStore, change: JsValue, downloads: Object);
}

impl CacheStore {
    pub(super) async fn blob(&self, digest: Digest) -> Option<Bytes> {
        bytes(self.js_blob(digest.to_string()).await).map(Bytes::from)
    }

    pub(super) async fn entries(&self) -> Vec<Entry> {
        read(self.js_entries().await)
    }

    /// The write goes on in the background.
    pub(super) async fn save(&self, mut change: Change, downloads: Vec<(Digest, Bytes)>) {
        change.entry.used = Date::now();
        let blobs = Object::new();
        for (digest, bytes) in downloads {
            set(&blobs, &digest.to_string(), &Uint8Array::from(&bytes[..]));
        }
        let apply = move |stored: JsValue| {
            change
                .apply(read(stored))
                .map_or(JsValue::UNDEFINED, |kept| list(kept.iter().map(write)))
        };
        self.js_save(Closure::once_into_js(apply), blobs);
    }
}

fn bytes(value: JsValue) -> Option<Vec<u8>> {
    value.dyn_ref().map(Uint8Array::to_vec)
}

fn items(value: JsValue) -> Array {
    value.dyn_into().unwrap_or_default()
}

/// A field that is damaged has its default.
fn read(stored: JsValue) -> Vec<Entry> {
    let text = |value: JsValue| value.as_string().unwrap_or_default();
    let number = |value: JsValue| value.as_f64().unwrap_or_default();
    let sizes = |value: JsValue| -> Sizes {
        let digests = Reflect::own_keys(&value).unwrap_or_default().into_iter().map(text);
        digests.map(|digest| (digest.clone(), number(field(&value, &digest)) as usize)).collect()
    };
    let entry = |stored: JsValue| Entry {
        task: text(field(&stored, "task")),
        version: number(field(&stored, "version")) as u32,
        info: bytes(field(&stored, "info")).unwrap_or_default(),
        blobs: sizes(field(&stored, "blobs")),
        shards: sizes(field(&stored, "shards")),
        served: items(field(&stored, "served")).into_iter().map(text).collect(),
        asked: field(&stored, "asked").is_truthy(),
        used: number(field(&stored, "used")),
    };
    items(stored).into_iter().map(entry).collect()
}

fn write(Entry { task, version, info, blobs, shards, served, asked, used }: &Entry) -> JsValue {
    let sizes = |sizes: &Sizes| {
        let object = Object::new();
        sizes.iter().for_each(|(digest, size)| set(&object, digest, &(*size).into()));
        object.into()
    };
    object(&[
        ("task", task.into()),
        ("version", (*version).into()),
        ("info", Uint8Array::from(&info[..]).into()),
        ("blobs", sizes(blobs)),
        ("shards", sizes(shards)),
        ("served", list(served)),
        ("asked", (*asked).into()),
        ("used", (*used).into()),
    ])
}
