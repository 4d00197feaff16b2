//! Carries messages and blobs to and from the aggregator.

mod endpoint;
mod retry;

pub(crate) use endpoint::Endpoint;
pub(crate) use retry::{Backoff, Transport};
