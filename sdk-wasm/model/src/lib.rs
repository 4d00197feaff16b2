//! A model on one machine: reads data into its tensors, and trains, runs and scores it on the
//! engine. Clients and the server both use it, and it makes no request.

pub mod data;
mod error;
mod model;
mod pace;
mod score;
#[cfg(not(target_arch = "wasm32"))]
pub mod scorer;
#[cfg(not(target_arch = "wasm32"))]
pub mod state_dict;

pub use error::Error;
pub use model::{FitProgress, LocalModel, backend_name, bind_inputs, fit_options};
pub use score::{Score, scoring};
