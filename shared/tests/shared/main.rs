//! The crate's tests, linked as one binary.

mod accounting;
mod batch;
mod batch_encoding;
mod cohort;
mod compression;
mod derived;
mod encoder;
mod encoding;
mod evaluation;
mod gaussian;
mod harness;
mod helper_task;
mod iblt;
mod noise;
mod outliers;
mod refusals;
mod sizing;
mod statistics;
mod tables;
mod task;
mod two_clients;
mod violations;
mod wire;
