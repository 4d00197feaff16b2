//! The three kinds of session, for JavaScript.

use std::time::Duration;

use covey_client::platform::{Eligibility, js};
use covey_client::{Job, SessionOptions};
use js_sys::Function;
use wasm_bindgen::prelude::*;
use wasm_split_helpers::wasm_split;

use super::client::WasmClient;
use super::parts::Entered;
use super::stop::Stop;
use super::trainer::LazyTrainer;
use super::{convert, records};
use crate::error::Error;

/// What a session needs besides its data.
#[wasm_bindgen]
pub struct WasmSession {
    task: String,
    options: SessionOptions,
    stop: Stop,
    on_progress: Function,
}

#[wasm_bindgen]
impl WasmSession {
    #[wasm_bindgen(constructor)]
    pub fn new(
        task: String,
        settings: JsValue,
        eligibility: Eligibility,
        stop: Stop,
        on_progress: Function,
    ) -> Self {
        let number = |name| js::field(&settings, name).as_f64();
        let options = SessionOptions {
            rounds: number("rounds").map(|rounds| rounds as u32),
            outlasts_pause: number("rounds").is_none(),
            max_wait: number("maxWait").map(|millis| Duration::from_micros((millis * 1e3) as u64)),
            schema: js::field(&settings, "schema").as_string(),
            is_device: js::field(&settings, "exclusive").is_truthy(),
            eligibility,
            ..SessionOptions::default()
        };
        Self { task, options, stop, on_progress }
    }
}

#[wasm_bindgen]
impl WasmClient {
    pub async fn train(
        &self,
        session: WasmSession,
        data: Function,
        preview: Option<usize>,
    ) -> Result<JsValue, Error> {
        train(self, session, data, preview).await?.await
    }

    pub async fn evaluate(
        &self,
        session: WasmSession,
        data: Function,
        version: Option<u32>,
    ) -> Result<JsValue, Error> {
        evaluate(self, session, data, version).await?.await
    }

    pub async fn report(&self, session: WasmSession, data: Function) -> Result<JsValue, Error> {
        report(self, session, data).await?.await
    }
}

#[wasm_split(rounds, fallible)]
fn train(
    client: &WasmClient,
    session: WasmSession,
    data: Function,
    preview: Option<usize>,
) -> Entered<'_, JsValue> {
    Ok(Box::pin(async move {
        let trainer = LazyTrainer::new(client, &session.task, data, &session.on_progress).await?;
        client.run(session, Job::train(trainer, preview)).await
    }))
}

#[wasm_split(rounds, fallible)]
fn evaluate(
    client: &WasmClient,
    session: WasmSession,
    data: Function,
    version: Option<u32>,
) -> Entered<'_, JsValue> {
    Ok(Box::pin(async move {
        let trainer = LazyTrainer::new(client, &session.task, data, &session.on_progress).await?;
        client.run(session, Job::evaluate(trainer, version)).await
    }))
}

#[wasm_split(session, fallible)]
fn report(client: &WasmClient, session: WasmSession, data: Function) -> Entered<'_, JsValue> {
    Ok(Box::pin(async move {
        client.run(session, Job::report(|encoder| records::add(&data, encoder))).await
    }))
}

impl WasmClient {
    async fn run(&self, session: WasmSession, job: Job<'_>) -> Result<JsValue, Error> {
        let WasmSession { task, options, stop, on_progress } = session;
        let on_progress = convert::progress_callback(&on_progress);
        let result = self.client.run(&task, job, &options, stop.0, on_progress).await?;
        Ok(js::object(&[
            ("rounds", result.rounds.into()),
            ("reason", result.reason.into()),
            ("version", result.version.into()),
        ]))
    }
}
