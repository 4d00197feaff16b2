//! Covey's aggregator and the `covey` command line. The binary is the interface; this library
//! exists for its tests.

mod bench;
pub mod cli;
mod coordinator;
mod export;
mod fedavg;
mod http;
mod kernels;
mod record;
mod rounds;
mod server;
mod simulate;
mod store;
mod task_file;
