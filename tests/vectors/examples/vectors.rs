//! Links the checks into a wasm module as `covey-wasm` links the SDK, so the two share dependencies.

use covey_vectors as _;
