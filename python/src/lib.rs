//! `covey._native`: what the Python package needs from Rust. `covey/_native.pyi` has its types.

mod command;
pub mod error;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    #[allow(non_upper_case_globals, reason = "Python names it so")]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    use crate::command::main;
}
