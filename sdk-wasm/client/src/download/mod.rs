//! Gets a version of a task's model: from the device's cache where it can, else from the server.
//! What its blobs mean is left to whoever loads it.

mod blobs;
mod tables;
mod version;

pub use blobs::Downloader;
pub use tables::Tables;
pub(crate) use version::Retained;
pub use version::Version;
