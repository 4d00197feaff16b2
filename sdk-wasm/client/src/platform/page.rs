//! What the TypeScript layer lends the client: leave to train.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};
use wasm_bindgen::prelude::*;

use super::interface::Platform;

/// How often eligibility is checked while the client is not held back.
const WHILE_TRAINING: Duration = Duration::from_millis(500);

#[wasm_bindgen]
extern "C" {
    /// `Eligibility` in `js/eligibility.ts`.
    #[wasm_bindgen(typescript_type = "object")]
    #[derive(Default)]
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
    /// Whether the app has stopped the call, and so wants nothing more of it sent.
    #[wasm_bindgen(method, js_name = isWithdrawn)]
    pub(crate) fn is_withdrawn(this: &Eligibility) -> bool;
}

impl Eligibility {
    /// Why the client may not train now. `idle` says that it is not admitted to a round.
    pub(crate) async fn hold(&self, idle: bool) -> Option<String> {
        self.js_hold(idle).await.as_string()
    }

    /// Drops the work, and gives `None`, once the client is no longer eligible to train.
    pub(crate) async fn unless_lapsed<T>(
        &self,
        platform: &dyn Platform,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        match select(pin!(work), pin!(self.lapse(platform))).await {
            Either::Left((done, _)) => Some(done),
            Either::Right(_) => None,
        }
    }

    async fn lapse(&self, platform: &dyn Platform) {
        platform.sleep(WHILE_TRAINING).await;
        while self.hold(false).await.is_none() && self.take_turn().await {
            platform.sleep(WHILE_TRAINING).await;
        }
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
