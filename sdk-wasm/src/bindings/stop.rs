//! Stops a call from JavaScript.

use covey_client::{AbortHandle, AbortRegistration};
use wasm_bindgen::prelude::*;

/// The stopping end of one session or `fit`.
#[wasm_bindgen]
pub struct Stopper {
    handle: AbortHandle,
    registration: Option<AbortRegistration>,
}

/// The end that is handed to the call.
#[wasm_bindgen]
pub struct Stop(pub(super) AbortRegistration);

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
