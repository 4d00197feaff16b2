//! What the wasm module offers to `js/service.ts`. None of it is public API: the TypeScript layer
//! has checked the shapes of the arguments, and runs one call at a time on a model.

mod client;
mod convert;
mod examples;
mod model;

pub(crate) use convert::rejection;
use futures_util::future::{AbortHandle, AbortRegistration};
use wasm_bindgen::prelude::*;

/// The stopping end of one `train` or `fit`.
#[wasm_bindgen]
pub struct Stopper {
    handle: AbortHandle,
    registration: Option<AbortRegistration>,
}

/// The end that is handed to the call.
#[wasm_bindgen]
pub struct Stop(AbortRegistration);

#[wasm_bindgen]
impl Stopper {
    #[wasm_bindgen(constructor)]
    pub fn new() -> Self {
        let (handle, registration) = AbortHandle::new_pair();
        Self { handle, registration: Some(registration) }
    }

    pub fn take(&mut self) -> Result<Stop, JsError> {
        self.registration.take().map(Stop).ok_or_else(|| JsError::new("a stopper serves one call"))
    }

    pub fn stop(&self) {
        self.handle.abort();
    }
}

#[wasm_bindgen(js_name = isLocal)]
pub fn is_local(server: &str) -> bool {
    crate::is_local(server)
}

/// SHA-256 in hexadecimal. WebCrypto is missing from a page without HTTPS.
#[wasm_bindgen]
pub fn digest(text: &str) -> String {
    covey_shared::Digest::of(text.as_bytes()).to_string()
}
