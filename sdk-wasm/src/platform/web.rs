//! A JavaScript host: a worker in a browser, or Node.

use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use js_sys::{Array, Promise, Uint8Array};
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::JsFuture;

pub(crate) use super::poll_slot::PollSlot;
pub(crate) use super::web_crypto::{agree, apply_masks, hash};
pub use super::web_url::Url;
use super::{HEADERS, Incoming, Outgoing, SendError};
use crate::Error;

/// Gives a bearer token: before the first request, and again when the server rejects the last.
pub type TokenSource = Box<dyn Fn() -> LocalBoxFuture<'static, Result<String, Error>>>;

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

pub(crate) struct Http;

impl Http {
    pub fn new(_server: &Url) -> Result<Self, String> {
        Ok(Self)
    }

    pub async fn send(&self, request: Outgoing) -> Result<Incoming, SendError> {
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

pub(crate) async fn sleep(duration: Duration) {
    // setTimeout fires at once when given more than it can hold.
    let millis = duration.as_millis().min(i32::MAX as u128) as u32;
    gloo_timers::future::TimeoutFuture::new(millis).await;
}

/// Goes through the event loop, so that messages and replies are delivered.
pub(crate) async fn yield_now() {
    sleep(Duration::ZERO).await;
}
