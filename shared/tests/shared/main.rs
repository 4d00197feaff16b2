//! The crate's tests, linked as one binary.

mod cohort;
mod compression;
mod encoding;
mod harness;
mod objections;
mod refusals;
mod sizing;
mod task;
mod wire;
