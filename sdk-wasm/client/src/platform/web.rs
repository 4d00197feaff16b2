//! The platform of a JavaScript host: a worker in a browser, or Node.

use std::time::Duration;

use covey_shared::Digest;
use covey_shared::secagg::client::{Masking, Uploaded};
use covey_shared::secagg::{Agreements, Mask, Masked, SharedSecret};
use covey_shared::vector::Vector;
use js_sys::{Array, Promise, Uint8Array};
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::JsFuture;
use wasm_split_helpers::wasm_split;

use super::interface::{Boxed, HEADERS, Incoming, Outgoing, Platform, SendError};
use super::js::field;
pub(crate) use super::poll_slot::PollSlot;
use super::web_crypto;
pub(crate) use super::web_query::read_query;
use crate::error::Error;

#[wasm_bindgen(raw_module = "../http.js")]
extern "C" {
    type Exchange;
    #[wasm_bindgen(catch)]
    fn send(
        url: &str,
        body: Option<Uint8Array>,
        token: Option<String>,
        headers: Array,
        timeout: f64,
        silence: Option<f64>,
    ) -> Result<Exchange, JsValue>;
    #[wasm_bindgen(method, getter)]
    fn answer(this: &Exchange) -> Promise;
    #[wasm_bindgen(method)]
    fn abort(this: &Exchange);
}

/// Closes its connection when dropped, by which the aggregator sees that a poll was given up.
struct Open(Exchange);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub struct System;

impl System {
    pub(crate) fn new(_server: &str) -> Result<Self, Error> {
        Ok(Self)
    }

    async fn attempt(request: Outgoing) -> Result<Incoming, SendError> {
        let Outgoing { url, body, token, timeout, silence } = request;
        let millis = |time: Duration| time.as_millis() as f64;
        let (body, names) = (body.as_deref().map(Uint8Array::from), HEADERS.map(JsValue::from));
        let names = names.iter().collect();
        let open = send(url.as_str(), body, token, names, millis(timeout), silence.map(millis));
        let open = Open(open.map_err(|_| SendError::Token)?);
        // fetch hides the cause from scripts.
        let hidden = "it is down, the network is, or its --allow-origin does not name this page";
        let answer = JsFuture::from(open.0.answer()).await;
        let answer: Array = answer.map_err(|_| SendError::Network(hidden.into()))?.unchecked_into();
        let headers: Array = answer.get(1).unchecked_into();
        Ok(Incoming {
            status: answer.get(0).as_f64().unwrap_or_default() as u16,
            headers: std::array::from_fn(|at| headers.get(at as u32).as_string()),
            body: answer.get(2).unchecked_into::<Uint8Array>().to_vec().into(),
        })
    }
}

impl Platform for System {
    fn send(&self, request: Outgoing) -> Boxed<'_, Result<Incoming, SendError>> {
        Box::pin(Self::attempt(request))
    }

    fn is_offline(&self) -> bool {
        field(&field(&js_sys::global(), "navigator"), "onLine") == false
    }

    /// Goes through the event loop, so that messages and replies are delivered.
    fn sleep(&self, duration: Duration) -> Boxed<'_, ()> {
        // setTimeout fires at once when given more than it can hold.
        let millis = duration.as_millis().min(i32::MAX as u128) as u32;
        Box::pin(gloo_timers::future::TimeoutFuture::new(millis))
    }

    fn hash<'a>(&'a self, bytes: &'a [u8]) -> Boxed<'a, Digest> {
        Box::pin(web_crypto::hash(bytes))
    }

    fn agree(&self, agreements: Agreements) -> Boxed<'_, Vec<SharedSecret>> {
        Box::pin(async { agree(agreements).await.await })
    }

    fn apply_masks(&self, masking: Masking) -> Boxed<'_, Result<(Uploaded, Masked), Error>> {
        Box::pin(async { apply_masks(masking).await.await })
    }

    fn apply_mask(&self, vector: Vector, mask: Mask) -> Boxed<'_, Result<Vector, Error>> {
        Box::pin(async { apply_mask(vector, mask).await.await })
    }
}

/// Those fields of a JSON object. The host's parser spares a page that reports statistics 9 kB.
pub(crate) fn json_strings<const N: usize>(json: &[u8], keys: [&str; N]) -> [Option<String>; N] {
    let object = js_sys::JSON::parse(&String::from_utf8_lossy(json)).unwrap_or_default();
    keys.map(|key| field(&object, key).as_string())
}

/// An HTTP date, in seconds since 1970. One that cannot be read is as 1970.
pub(crate) fn read_date(text: &str) -> Option<u64> {
    Some((js_sys::Date::parse(text) / 1e3) as u64)
}

// Every page has the platform, and only one protocol needs each of these. The code that calls them
// is in the same part of the wasm module, so loading that cannot fail.
#[wasm_split(cohort)]
fn agree(agreements: Agreements) -> Boxed<'static, Vec<SharedSecret>> {
    Box::pin(web_crypto::agree(agreements))
}

#[wasm_split(cohort)]
fn apply_masks(masking: Masking) -> Boxed<'static, Result<(Uploaded, Masked), Error>> {
    Box::pin(web_crypto::apply_masks(masking))
}

#[wasm_split(batch)]
fn apply_mask(vector: Vector, mask: Mask) -> Boxed<'static, Result<Vector, Error>> {
    Box::pin(web_crypto::apply_mask(vector, mask))
}
