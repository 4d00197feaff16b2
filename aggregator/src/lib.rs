//! Covey's aggregator and the `covey` command line. The binary is the interface; this library
//! exists for its tests and benchmarks.

pub mod cli;
mod coordinator;
mod export;
mod fedavg;
mod http;
pub mod kernels;
mod record;
mod rounds;
mod server;
mod simulate;
mod store;
mod task_file;
