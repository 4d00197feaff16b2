//! Differential privacy for a client's whole update: the noise, what it costs, and what a client
//! accepts. docs/privacy.md states the guarantee.

mod accountant;
#[cfg(feature = "server")]
mod gaussian;
mod guarantee;
#[cfg(feature = "server")]
mod ledger;
mod noise;
#[cfg(feature = "server")]
mod settings;

#[cfg(feature = "server")]
pub(crate) use accountant::affordable_cost;
pub use accountant::epsilon;
#[cfg(feature = "server")]
pub use gaussian::DiscreteGaussian;
pub use guarantee::{DpGuarantee, DpPolicy};
#[cfg(feature = "server")]
pub use ledger::{Entry, Spent};
#[cfg(feature = "server")]
pub(crate) use noise::MAX_VARIANCE;
pub(crate) use noise::gaussian_cost;
pub use noise::{MAX_SIGMA, Mechanism, Noise};
#[cfg(feature = "server")]
pub use settings::Privacy;
