//! Differential privacy for a client's whole update: the noise, what it costs, and what a client
//! accepts. docs/privacy.md states the guarantee.

mod accountant;
#[cfg(feature = "server")]
mod calibration;
mod guarantee;
#[cfg(feature = "server")]
mod ledger;
mod noise;

pub use accountant::epsilon;
#[cfg(feature = "server")]
pub use calibration::{Calibration, Privacy};
pub use guarantee::{DpGuarantee, DpPolicy};
#[cfg(feature = "server")]
pub use ledger::{Entry, Spent};
pub use noise::{Mechanism, Noise};
