//! Encodings give a cohort's integers their meaning. The cohort itself only sums them.

#[cfg(feature = "server")]
mod aggregate;
mod contribution;
#[cfg(feature = "server")]
mod scale;
mod sketch;
mod update;

#[cfg(feature = "server")]
pub use aggregate::{Aggregate, Overflow};
pub use contribution::{Contribution, ContributionError};
#[cfg(feature = "server")]
pub use scale::{Compression, Precision, Scale};
pub use sketch::Sketch;
pub use update::{Encoding, MAX_PARAMETERS};
