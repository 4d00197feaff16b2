//! What clients and the aggregator must agree on: messages, the task definition, the encoding of
//! updates and both sides of secure aggregation. Nothing here does I/O or reads a clock.

pub mod data;
pub mod encoding;
mod ids;
mod refusal;
pub mod secagg;
#[cfg(feature = "server")]
pub mod task;
pub mod training;
pub mod vector;
pub mod weights;
pub mod wire;

pub use ids::{CohortId, Digest, Ticket};
pub use refusal::{Code, Refusal};

/// Carried by every message and bound into every key.
pub const PROTOCOL_VERSION: u16 = 1;
