//! Values and errors on their way between JavaScript and Rust.

use covey_client::platform::js::{list, object, set};
use covey_client::{Error, Preview, Progress};
use covey_engine::Backend;
use covey_model::backend_name;
use js_sys::{Function, Promise};
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::JsFuture;

use crate::error;

impl From<error::Error> for JsValue {
    fn from(error::Error(error): error::Error) -> Self {
        let thrown = js_sys::Error::new(&error.to_string());
        set(&thrown, "code", &error.code().into());
        thrown.into()
    }
}

/// A count as a number, where a `u64` would become a BigInt.
pub fn count(count: u64) -> JsValue {
    (count as f64).into()
}

pub fn backend(name: Option<&str>) -> Result<Backend, Error> {
    let name = name.unwrap_or("auto");
    let found = [Backend::Auto, Backend::WebGpu, Backend::Cpu]
        .into_iter()
        .find(|&each| backend_name(each) == name);
    found.ok_or_else(|| {
        Error::InvalidOptions(format!("`backend` must be auto, webgpu or cpu, not \"{name}\""))
    })
}

/// Calls an async function of the TypeScript layer, which rejects with a code and a message.
pub async fn call(function: &Function) -> Result<JsValue, Error> {
    call_with(function, JsValue::UNDEFINED).await
}

pub async fn call_with(function: &Function, argument: JsValue) -> Result<JsValue, Error> {
    let promise = function.call1(&JsValue::NULL, &argument)?;
    Ok(JsFuture::from(Promise::resolve(&promise)).await?)
}

pub fn progress_callback(function: &Function) -> impl Fn(Progress) {
    // The function only posts a message, so there is no failure to act on.
    move |event| drop(function.call1(&JsValue::NULL, &progress(event)))
}

fn progress(progress: Progress) -> JsValue {
    let event = |phase: &str, fields: &[_]| object(&[&[("phase", phase.into())], fields].concat());
    match progress {
        Progress::Held { cause } => event("held", &[("cause", cause.into())]),
        Progress::Offline { cause } => event("offline", &[("cause", cause.into())]),
        Progress::Skipped { rows } => event("skipped", &[("rows", rows.into())]),
        Progress::Replaced { filled, unlisted } => {
            event("replaced", &[("filled", filled.into()), ("unlisted", unlisted.into())])
        }
        Progress::Queued => event("queued", &[]),
        Progress::Downloading { version } => event("downloading", &[("version", version.into())]),
        Progress::Training { step, steps, backend, examples, examples_per_second } => event(
            "training",
            &[
                ("step", count(step)),
                ("steps", count(steps)),
                ("backend", backend.into()),
                ("examples", count(examples)),
                ("examplesPerSecond", examples_per_second.into()),
            ],
        ),
        Progress::Evaluating { examples, total } => {
            event("evaluating", &[("examples", examples.into()), ("total", total.into())])
        }
        Progress::Waiting { joined, needed } => {
            event("waiting", &[("joined", joined.into()), ("needed", needed.into())])
        }
        Progress::Sharing => event("sharing", &[]),
        Progress::Uploading { preview: None } => event("uploading", &[]),
        Progress::Uploading { preview: Some(Preview { update, masked }) } => {
            let preview = object(&[("update", list(update)), ("masked", list(masked))]);
            event("uploading", &[("preview", preview)])
        }
        Progress::Unmasking => event("unmasking", &[]),
        Progress::Committed { version, rounds } => {
            event("committed", &[("version", version.into()), ("rounds", rounds.into())])
        }
        Progress::Uploaded { version, rounds } => {
            event("uploaded", &[("version", version.into()), ("rounds", rounds.into())])
        }
        Progress::Failed { cause } => event("failed", &[("cause", cause.into())]),
        Progress::Missed { cause } => event("missed", &[("cause", cause.into())]),
    }
}
