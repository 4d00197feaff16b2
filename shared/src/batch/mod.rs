//! The protocol in which a client uploads once: its vector goes to the aggregator under a mask, and
//! the mask's seed is sealed to a helper, which releases only the noised sum of a batch's masks.
//!
//! docs/helper-protocol.md gives the steps and what they guarantee.

mod accepts;
mod client;
#[cfg(feature = "server")]
mod keys;
mod origin;
#[cfg(feature = "server")]
mod part;
mod report;
mod terms;

pub use accepts::{Accepts, Kind};
pub use client::{Checked, Expected, Mismatch};
#[cfg(feature = "server")]
pub use keys::{BatchKey, SigningKey};
pub use origin::{LOCAL_ORIGIN, is_loopback, origin};
#[cfg(feature = "server")]
pub use part::Part;
pub use report::{BatchPublicKey, Nonce, SealedSeed};
pub use terms::{MAX_REPORTS, PROTOCOL, Signature, SignedTerms, Terms};

pub use crate::helper_key::{HelperKey, InvalidKey};
pub use crate::ids::BatchId;
