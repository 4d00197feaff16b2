//! Carries messages and blobs to and from the aggregator.

mod endpoint;
mod retry;

pub(crate) use endpoint::{Described, Endpoint};
pub(crate) use retry::{Backoff, Transport};
