//! `covey._native`: what the Python package needs from Rust. `covey/_native.pyi` has its types.

mod admin;
mod caller;
mod client;
mod command;
mod error;
mod evaluation;
mod export;
mod policy;
mod session;
mod statistics;
mod tensors;
mod trainer;
mod weights;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        admin::Admin,
        client::Client,
        command::main,
        evaluation::Scorer,
        export::{Engine, check_task, read_task, record_export},
        session::Session,
        statistics::{Records, report},
        tensors::check_tensors,
        trainer::{evaluate, train},
        weights::unwrapped,
    };

    #[pymodule_export]
    #[allow(non_upper_case_globals, reason = "Python names it so")]
    const __version__: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const MAX_VALUES: usize = covey_engine::MAX_VALUES;
    #[pymodule_export]
    const SAFETENSORS_BYTES: u64 = covey_server::task_file::MAX_SAFETENSORS_BYTES;
}
