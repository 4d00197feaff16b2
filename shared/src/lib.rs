//! What clients and the aggregator must agree on: messages, the task definition, the encoding of
//! updates, all sides of both protocols, and privacy accounting. Nothing here does I/O or reads a
//! clock.

mod abridge;
pub mod batch;
pub mod data;
pub mod encoding;
pub mod evaluation;
mod helper_key;
pub mod iblt;
mod ids;
mod model_info;
pub mod policy;
pub mod privacy;
mod refusal;
pub mod secagg;
pub mod staleness;
pub mod statistics;
pub mod table;
#[cfg(feature = "server")]
pub mod task;
pub mod training;
pub mod weights;
pub mod wire;

pub use abridge::abridged;
pub use covey_vector as vector;
pub use ids::{BatchId, CohortId, Digest, Ticket};
pub use model_info::ModelInfo;
pub use refusal::{Code, Refusal};

/// Carried by every message and bound into every key.
pub const PROTOCOL_VERSION: u16 = 1;

/// What a client says that it can encode. A cohort uses the lowest of its members' revisions, and
/// from 1 on has [bounds](encoding::Encoding::with_bounds) or a
/// [count of those who diverged](encoding::Encoding::counting_diverged).
pub const ENCODING_REVISION: u16 = 1;
