//! The batches of a task that has a helper.

mod spec;

pub use self::spec::BatchSpec;
