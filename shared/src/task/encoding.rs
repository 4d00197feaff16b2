//! How a task's settings decide the encoding of its cohorts or batches, and the bounds on its rounds.

use std::ops::Range;

use super::{Calibration, Task, TaskError};
use crate::encoding::{Closing, Encoding, Scale};
use crate::weights::Shape;
use crate::{CohortId, Digest};

impl Task {
    /// How a cohort of this size, or a batch with room for so many reports, encodes its updates, if all its members know this
    /// [`revision`](crate::ENCODING_REVISION). It fails only as [`Calibration::of`] does.
    pub fn encoding(
        &self,
        shape: &Shape,
        scale: Scale,
        cohort: CohortId,
        clients: u32,
        revision: u16,
    ) -> Result<Encoding, TaskError> {
        let scale = match (self.has_graph(), shape.0.iter().any(|tensor| tensor.statistic)) {
            (true, _) => scale,
            (false, true) => scale.for_any_loop(),
            // A variance may then pass for a weight. Its changes can be so much larger than the
            // others' that 32 bits would seem to be enough, and would drown those in rounding.
            (false, false) => scale.for_any_loop().widened(),
        };
        let encoding = match Calibration::of(self, shape)? {
            Some(calibration) => calibration.encoding(scale, cohort, clients),
            None => scale
                .encoding(shape, self.compression, cohort, clients)
                .with_steps(self.train.normalize_steps),
        };
        let revised = || {
            let bounded = || encoding.with_bounds(scale.update_bounds(self.learning_settings()));
            encoding.counting_diverged().or_else(|| self.has_bounds().then(bounded)?)
        };
        Ok((revision >= 1).then(revised).flatten().unwrap_or(encoding))
    }

    /// Whether its rounds are guarded against outliers. Those are judged by the steps that `[train]`
    /// implies, and a client's own loop may take any.
    pub fn has_bounds(&self) -> bool {
        self.privacy.is_none() && self.has_graph()
    }

    /// For a round whose cohorts were encoded by `scale`. The first is round 1.
    pub fn closing<'a>(
        &self,
        round: u32,
        scale: Scale,
        weights: &'a [f32],
        statistics: &'a [Range<usize>],
    ) -> Closing<'a> {
        let (settings, training) = (self.learning_settings(), self.training_in(round));
        let next_learning_rate = self.training_in(round + 1).learning_rate;
        Closing { settings, training, next_learning_rate, scale, weights, statistics }
    }

    fn learning_settings(&self) -> Digest {
        Digest::of(serde_json::json!([self.train, self.schedule]).to_string().as_bytes())
    }
}
