//! Differential privacy for a client's whole update: the noise, what it costs, and what a client
//! accepts. docs/privacy.md states the guarantee.

mod accountant;
mod guarantee;
#[cfg(feature = "server")]
mod ledger;
mod noise;
#[cfg(feature = "server")]
mod settings;

#[cfg(feature = "server")]
pub(crate) use accountant::affordable_cost;
pub use accountant::epsilon;
pub use guarantee::{DpGuarantee, DpPolicy};
#[cfg(feature = "server")]
pub use ledger::{Entry, Spent};
#[cfg(feature = "server")]
pub(crate) use noise::MAX_VARIANCE;
pub use noise::{Mechanism, Noise};
#[cfg(feature = "server")]
pub use settings::Privacy;
