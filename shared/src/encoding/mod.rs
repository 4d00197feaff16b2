//! Encodings give a cohort's integers their meaning. The cohort itself only sums them.

#[cfg(feature = "server")]
mod aggregate;
mod contribution;
#[cfg(feature = "server")]
mod histograms;
#[cfg(feature = "server")]
mod noised;
mod numbers;
#[cfg(feature = "server")]
mod outliers;
#[cfg(feature = "server")]
mod peel;
mod private;
#[cfg(feature = "server")]
mod scale;
mod sizes;
mod sketch;
mod sparse;
mod update;

#[cfg(feature = "server")]
pub use aggregate::{Aggregate, Clipping, Overflow, RowSums};
pub use contribution::{Contribution, ContributionError, Failure, Rows, Sizes};
#[cfg(feature = "server")]
pub use histograms::Histograms;
#[cfg(feature = "server")]
pub use outliers::{Bounded, Closing, Outliers};
#[cfg(feature = "server")]
pub use peel::Stall;
#[cfg(feature = "server")]
pub use scale::{Compression, Precision, Scale};
pub use sizes::allowance;
pub use sketch::Sketch;
#[cfg(feature = "server")]
pub(crate) use sketch::span;
pub use sparse::{Capacity, Sparse};
pub use update::{Encoding, MAX_INPUTS, MAX_LENGTH, MAX_PARAMETERS};
