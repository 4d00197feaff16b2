//! Safetensors files: any model's `state_dict` is saved as one, and one is a model with no graph.

mod read;
mod record;
mod write;

pub use read::open_safetensors;
