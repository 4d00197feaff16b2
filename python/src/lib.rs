//! `covey._native`: what the Python package needs from Rust. `covey/_native.pyi` has its types.

mod admin;
pub mod caller;
mod client;
mod command;
pub mod error;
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
    #[allow(non_upper_case_globals, reason = "Python names it so")]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    use crate::command::main;

    #[pymodule_export]
    use crate::admin::Admin;

    #[pymodule_export]
    use crate::{client::Client, session::Session, trainer::train, weights::unwrapped};

    #[pymodule_export]
    const SAFETENSORS_BYTES: u64 = covey_server::task_file::MAX_SAFETENSORS_BYTES;
    #[pymodule_export]
    use crate::tensors::check_tensors;

    #[pymodule_export]
    use crate::{
        evaluation::{Scorer, evaluate},
        statistics::{Records, report},
    };

    #[pymodule_export]
    const MAX_VALUES: usize = covey_engine::MAX_VALUES;
    #[pymodule_export]
    use crate::export::{Engine, check_task, read_task, record_export};
}
