//! Covey's aggregator and the `covey` command line. The binary is the interface; this library
//! exists for its tests.

mod access;
mod admin;
mod bench;
pub mod cli;
mod cluster;
mod collector;
mod coordinator;
mod data_args;
mod dataset;
mod export;
mod hold;
mod http;
mod kernels;
mod metrics;
mod node;
mod optimizer;
mod output;
mod record;
mod retry;
mod rounds;
mod runner;
mod server;
mod simulate;
mod statistics;
mod store;
mod table;
mod task_file;
mod warnings;
