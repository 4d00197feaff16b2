//! Statistics as an encoding. The aggregator's [`StatisticsQuery`] tells a client which totals of
//! its records to work out. The client's [`Encoder`] gives those as [`Answers`], which its
//! [`StatisticsPlan`] makes into lanes. docs/protocol.md gives each step.

mod encoder;
mod plan;
mod query;

pub use encoder::{BadValue, Encoder, EncoderError, MAX_RECORDS, MAX_TOTALS, PADDING, Value};
pub use plan::{Answers, GROUP_BYTES, MAX_STRING_BYTES, MAX_STRINGS, StatisticsPlan, Strings};
pub use query::{Kind, LIMB_BITS, LOG_UNIT, Measure, Part, StatisticsQuery, Term};
