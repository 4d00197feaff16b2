//! Encodings give a cohort's integers their meaning. The cohort itself only sums them.

mod update;

pub use update::{Aggregate, Contribution, ContributionError, Encoding, MAX_PARAMETERS, Precision};
