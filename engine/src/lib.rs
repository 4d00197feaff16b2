//! ONNX in, trained weights out, with SIMD on the CPU or with WebGPU.
//!
//! A [`Graph`] is a validated model. A [`Model`] puts its weights on a back end, where it predicts
//! and trains. For each batch size the graph is lowered to primitives (`lower`, `ir`), given a
//! loss and an optimizer (`step`), and compiled to kernel calls (`plan`) that `cpu` or `gpu` runs.
//!
//! The crate reads no files, no clock and no source of randomness.

mod cache;
mod check;
mod cpu;
mod data;
mod device;
mod error;
mod executor;
mod export;
mod fit;
#[cfg(feature = "gpu")]
mod gpu;
#[cfg(feature = "gpu")]
mod gpu_part;
mod graph;
mod ir;
mod limits;
mod lower;
mod model;
mod onnx;
mod options;
mod plan;
mod signature;
mod step;
#[cfg(not(target_arch = "wasm32"))]
mod tensor_file;
#[cfg(test)]
mod tests;

pub use data::{Dataset, Values};
pub use error::Error;
pub use export::Recorded;
pub use fit::{Fit, FitReport};
pub use graph::{Form, Graph, StateTensor, StateValues, Table};
pub use limits::PARAMETERS as MAX_VALUES;
pub use model::{Model, Query};
pub use options::{Backend, FitOptions, Loss, Optimizer};
pub use signature::{Element, Parameter, Port};
pub use step::Labels;
#[cfg(not(target_arch = "wasm32"))]
pub use tensor_file::open_safetensors;
