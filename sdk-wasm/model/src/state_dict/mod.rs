//! Exchanges weights with PyTorch and other tools, by the names of a `state_dict`.

mod export;
mod import;

pub use export::{Format, NoGraph};
pub use import::{WeightsFile, float_values, unwrapped, weights};
