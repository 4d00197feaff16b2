//! What a session contributes: an update, an evaluation or a report of statistics.

mod evaluation;
mod statistics;
mod trainer;
mod training;
mod work;

use covey_shared::statistics::Encoder;

use self::evaluation::Evaluation;
use self::statistics::Statistics;
pub use self::trainer::{LOCAL_RECORD, Trainer, Update};
use self::training::Training;
pub(crate) use self::work::no_draw;
pub use self::work::{Destination, Draw, Input, Work};
use crate::error::Error;
use crate::platform::MaybeSend;

/// One session's work. A program links the code of only those kinds that it makes.
pub struct Job<'a>(pub Box<dyn Work + 'a>);

impl<'a> Job<'a> {
    /// Trains the task's model. `preview` is how many values of each update to report with
    /// [`Progress::Uploading`](crate::Progress::Uploading).
    pub fn train(trainer: impl Trainer + 'a, preview: Option<usize>) -> Self {
        Self(Box::new(Training::new(Box::new(trainer), preview)))
    }

    /// Scores that version, or else the one that the aggregator names. That counts as one round.
    pub fn evaluate(trainer: impl Trainer + 'a, version: Option<u32>) -> Self {
        Self(Box::new(Evaluation::new(Box::new(trainer), version)))
    }

    /// Reports the totals of the records that `add` gives to the task's encoder. It is called once,
    /// when the client is admitted. That counts as one round.
    pub fn report<F: Future<Output = Result<Encoder, Error>> + MaybeSend + 'a>(
        add: impl FnOnce(Encoder) -> F + MaybeSend + 'a,
    ) -> Self {
        Self(Box::new(Statistics::new(add)))
    }
}
