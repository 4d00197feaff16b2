//! A client's session: check in, do its work, join a cohort, and again until it has counted enough.

mod admission;
mod budget;
mod cohort;
mod driver;
mod options;
mod wait;

pub use self::options::{SessionOptions, SessionResult};
