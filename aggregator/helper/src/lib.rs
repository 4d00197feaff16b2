//! The helper: it signs a batch's terms with a key for that batch alone, and releases the noised sum
//! of the batch's masks once.
//!
//! A [`Service`] does that work. An aggregator reaches one through a [`Helper`], in its own process
//! or over HTTP.

mod aggregator;
mod error;
mod floors;
mod handle;
pub mod keys;
pub mod messages;
mod metrics;
mod remote;
mod service;
mod work;

pub use self::aggregator::{Aggregator, Turn};
pub use self::error::HelperError;
pub use self::floors::Floors;
pub use self::handle::{Helper, Helpers};
pub use self::metrics::METRICS;
pub use self::remote::{Credentials, TOKEN_VARIABLE};
pub use self::service::Service;
