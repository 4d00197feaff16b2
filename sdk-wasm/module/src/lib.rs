//! The wasm module, whose exports are all in `covey-sdk`.
//!
//! Loops are vectorized at link time, and only if the last crate is built for speed. This one is,
//! so that `covey-sdk` can be built for size.

#[cfg(target_arch = "wasm32")]
use covey_sdk as _;
