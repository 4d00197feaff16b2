//! Encodings give a cohort's integers their meaning. The cohort itself only sums them.

#[cfg(feature = "server")]
mod aggregate;
mod contribution;
#[cfg(feature = "server")]
mod noised;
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
pub use aggregate::{Aggregate, Overflow};
pub use contribution::{Contribution, ContributionError, Failure};
#[cfg(feature = "server")]
pub use noised::Clipping;
#[cfg(feature = "server")]
pub use outliers::{Bounded, Closing, Histograms, Outliers};
#[cfg(feature = "server")]
pub use peel::{RowSums, Stall};
#[cfg(feature = "server")]
pub use scale::{Compression, Precision, Scale};
pub use sizes::{Sizes, allowance};
pub use sketch::Sketch;
#[cfg(feature = "server")]
pub(crate) use sketch::span;
pub use sparse::{Capacity, Rows, Sparse};
pub use update::{Encoding, MAX_PARAMETERS, REVISION};
