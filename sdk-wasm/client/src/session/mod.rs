//! A client's session: check in, do its work, give it to a cohort or a batch, and again until it has
//! counted enough.

mod admission;
mod batch;
mod budget;
mod cohort;
mod driver;
mod options;
mod state;
mod unsent;
mod wait;

pub use self::options::{SessionOptions, SessionResult};
