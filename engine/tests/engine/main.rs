//! The engine through its public interface. `fixtures/generate.py` writes the expected values.

#[cfg(feature = "gpu")]
mod check;
mod exports;
mod files;
mod freezing;
mod layers;
mod masks;
mod memory;
mod modules;
mod probabilities;
mod pytorch;
mod support;
mod tensors;
mod training;
