//! What the wasm module offers to `js/service.ts`. None of it is public API: the TypeScript layer
//! has checked the shapes of the arguments, and runs one call at a time on a model.

mod client;
mod convert;
mod examples;
mod model;
mod parts;
mod records;
mod session;
mod stop;
mod trainer;

use wasm_bindgen::prelude::*;

#[wasm_bindgen(js_name = isLocal)]
pub fn is_local(server: &str) -> bool {
    covey_client::is_local(server)
}

/// SHA-256 in hexadecimal. WebCrypto is missing from a page without HTTPS.
#[wasm_bindgen]
pub fn digest(text: &str) -> String {
    covey_shared::Digest::of(text.as_bytes()).to_string()
}
