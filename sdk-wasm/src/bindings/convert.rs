//! Values and errors on their way between JavaScript and Rust.

use covey_engine::{Backend, Dataset, Values};
use js_sys::{Array, Float32Array, Function, Int32Array, Promise, Reflect};
use serde::Serialize;
use serde::de::DeserializeOwned;
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::JsFuture;

use crate::progress::backend_name;
use crate::{Error, Progress};

impl From<Error> for JsValue {
    fn from(error: Error) -> Self {
        let thrown = js_sys::Error::new(&error.to_string());
        // Setting a property of a fresh object cannot fail.
        let _ = Reflect::set(&thrown, &"code".into(), &error.code().into());
        thrown.into()
    }
}

fn field(object: &JsValue, name: &str) -> JsValue {
    Reflect::get(object, &name.into()).unwrap_or_default()
}

pub fn options<T: DeserializeOwned>(value: JsValue) -> Result<T, Error> {
    serde_wasm_bindgen::from_value(value).map_err(|error| Error::InvalidOptions(error.to_string()))
}

pub fn to_js(value: &impl Serialize) -> JsValue {
    serde_wasm_bindgen::to_value(value).expect("reports are plain data")
}

pub fn backend(name: Option<&str>) -> Result<Backend, Error> {
    let name = name.unwrap_or("auto");
    let found = [Backend::Auto, Backend::WebGpu, Backend::Cpu]
        .into_iter()
        .find(|&each| backend_name(each) == name);
    found.ok_or_else(|| {
        Error::InvalidOptions(format!("`backend` must be auto, webgpu or cpu, not {name:?}"))
    })
}

fn values(array: JsValue) -> Values {
    match array.dyn_into::<Int32Array>() {
        Ok(integers) => Values::I32(integers.to_vec()),
        Err(floats) => Values::F32(floats.unchecked_into::<Float32Array>().to_vec()),
    }
}

/// From `[{ name, values }]`.
pub fn inputs(list: &JsValue) -> Vec<(String, Values)> {
    let input = |each| {
        (field(&each, "name").as_string().unwrap_or_default(), values(field(&each, "values")))
    };
    Array::from(list).into_iter().map(input).collect()
}

/// From `{ inputs, labels, weights }`.
pub fn dataset(data: &JsValue) -> Dataset {
    Dataset {
        inputs: inputs(&field(data, "inputs")),
        labels: Some(field(data, "labels")).filter(JsValue::is_object).map(values),
        weights: field(data, "weights").dyn_ref().map(Float32Array::to_vec),
    }
}

/// Calls an async function of the TypeScript layer, which rejects with a code and a message.
pub async fn call(function: &Function) -> Result<JsValue, Error> {
    let result = async { JsFuture::from(Promise::resolve(&function.call0(&JsValue::NULL)?)).await };
    result.await.map_err(|error: JsValue| {
        let text = |name| field(&error, name).as_string().unwrap_or_default();
        Error::Callback { code: text("code"), message: text("message") }
    })
}

pub fn progress_callback(function: &Function) -> impl FnMut(Progress) {
    // The function only posts a message, so there is no failure to act on.
    move |progress| drop(function.call1(&JsValue::NULL, &to_js(&progress)))
}
