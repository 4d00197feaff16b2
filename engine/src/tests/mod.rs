//! Tests that need the engine's insides: single kernels, plans, and files that no exporter writes.

mod absurd;
mod integers;
mod kernels;
mod machine;
mod onnx_cases;
mod operators;
mod plans;
