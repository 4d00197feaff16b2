//! Joins Covey's client to its engine: a trainer, and models to predict with. For WebAssembly it
//! also has the bindings that `js/` wraps.

#[cfg(target_arch = "wasm32")]
mod bindings;
mod error;
pub mod local;
mod shared_model;
mod tables;
mod trainer;
pub mod update;

pub use shared_model::SharedModel;
pub use trainer::{Engine, Wanted};
