//! Secure aggregation: double masking (Bonawitz et al. 2017) on a sparse graph (Bell et al. 2020).
//!
//! Both sides are state machines that take messages and return messages. docs/protocol.md gives
//! the steps and what they guarantee.

pub mod client;
#[cfg(not(target_arch = "wasm32"))]
mod kernels;
mod keys;
mod mask;
mod messages;
#[cfg(feature = "server")]
mod recovery;
#[cfg(feature = "server")]
pub mod server;
mod shamir;
mod sizing;

#[cfg(not(target_arch = "wasm32"))]
pub use kernels::Kernels;
pub use keys::{Agreements, Keys, Peer, SharedSecret, Terms};
pub use mask::Mask;
pub use messages::{
    Advert, Delivery, Masked, Reveal, RevealedShare, Roster, SealedShare, Shares, Step,
};
#[cfg(feature = "server")]
pub use recovery::{Abort, Recovery};
pub(crate) use sizing::smallest_sum;
pub use sizing::{DEFAULT_MIN_CLIENTS, Fraction, MAX_CLIENTS, MAX_NEIGHBOURS, MIN_CLIENTS, Sizing};
