//! Covey's client: downloads a task's model, trains it on local data and contributes the update
//! under masks. It builds natively, and for WebAssembly with the bindings that `js/` wraps.

#[cfg(target_arch = "wasm32")]
mod bindings;
mod client;
mod download;
mod error;
mod local;
mod platform;
mod progress;
mod tables;
mod train;
mod transport;

pub use client::{Client, ClientOptions};
pub use download::SharedModel;
pub use error::{CALLBACK, Error};
pub use futures_util::future::{AbortHandle, AbortRegistration};
pub use platform::{DeviceState, TokenSource};
#[cfg(not(target_arch = "wasm32"))]
pub use platform::{http_builder, http_client, trust_only};
pub use progress::{Preview, Progress};
pub use train::{Evaluation, Source, TrainOptions, TrainResult, Wanted};
pub use transport::{Transport, is_local};
