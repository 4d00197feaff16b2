//! Differential privacy for a client's whole update: the noise, what it costs, and what a client
//! accepts. docs/privacy.md states the promise.

mod accountant;
#[cfg(feature = "server")]
mod calibration;
#[cfg(feature = "server")]
mod ledger;
mod noise;
mod promise;

pub use accountant::epsilon;
#[cfg(feature = "server")]
pub use calibration::{Calibration, Privacy};
#[cfg(feature = "server")]
pub use ledger::{Entry, Spent};
pub use noise::{Mechanism, Noise};
pub use promise::{Demand, Promise};
