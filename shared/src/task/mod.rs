//! The task definition, with its defaults. docs/task-file.md describes each key.
//!
//! Each section has a file, with the rules on that section alone. [`Task`] is made of the sections,
//! and `validate` has the rules that span them.

mod calibration;
mod change;
mod data;
mod definition;
mod derived;
mod duration;
mod encoding;
mod error;
mod evaluate;
mod field;
mod helper;
mod learning;
mod no_graph;
mod parse;
mod query;
mod round;
mod statistics;
mod tables;
mod validate;

pub use self::calibration::Calibration;
pub use self::definition::{Task, Test};
pub use self::duration::Period;
pub use self::error::TaskError;
pub use self::evaluate::Evaluate;
pub use self::field::{Field, Operator};
pub use self::helper::{BatchSizes, HelperSettings, USUAL_BATCH};
pub use self::learning::{Decay, Learner, Schedule, Server, ServerOptimizer};
pub use self::round::{MAX_ROUND, Mode, Round, Secure};
pub use self::statistics::{OutOfRange, Statistics};
pub use self::tables::{RowOptimizer, TableSettings};
