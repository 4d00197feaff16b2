//! The aggregator's side of `[evaluate]`: what it asks of the clients that score a version, and how it
//! reads their sums.

use std::sync::Arc;

use covey_shared::encoding::{Encoding, Scale, Sketch};
use covey_shared::evaluation::{DedupTag, Scoring, Totals, cohort_binding};
use covey_shared::privacy::{DpGuarantee, Noise};
use covey_shared::task::{Calibration, Secure, Task};
use covey_shared::vector::{Layout, Vector};
use covey_shared::wire::Plan;
use covey_shared::{CohortId, Digest, ModelInfo};
use serde::{Deserialize, Serialize};

/// Whether a device is among the share that evaluates the version of its dedup tag, so that the others
/// keep their budgets for training. The tag is a hash, so asking again gives the same answer.
pub(crate) fn is_asked(task: &Task, DedupTag { digest, .. }: DedupTag) -> bool {
    let draw = u32::from_le_bytes(std::array::from_fn(|index| digest.0[index]));
    f64::from(draw) < task.evaluation_share() * 2f64.powi(32)
}

/// What a task asks of evaluators, under its present settings.
pub struct EvaluationJob {
    task: Arc<Task>,
    /// That of training, whose budget an evaluation draws on.
    guarantee: Option<DpGuarantee>,
}

impl EvaluationJob {
    /// `None` for a task without `[evaluate]`. The task must have passed its checks.
    pub fn of(task: Arc<Task>, guarantee: Option<DpGuarantee>) -> Option<Self> {
        task.evaluate.is_some().then_some(Self { task, guarantee })
    }

    /// `scoring` is what the version's graph allows.
    pub fn plan(&self, model: ModelInfo, scoring: Scoring) -> Plan {
        Plan {
            model,
            training: self.task.train.clone(),
            max_weight: None,
            heartbeat: self.task.round.step_timeout / 3,
            privacy: self.guarantee,
            scoring: Some(self.task.scoring(scoring)),
            sizes: Some(self.task.evaluation_sizes()),
            helper: None,
        }
    }

    /// For one sum of at most so many `clients`.
    pub fn spec(
        &self,
        model: ModelInfo,
        scoring: Scoring,
        cohort: CohortId,
        clients: u32,
    ) -> EvaluationSpec {
        let (task, scoring) = (&*self.task, self.task.scoring(scoring));
        let noise = self.guarantee.and_then(|guarantee| {
            let calibration = Calibration::of_evaluation(task, guarantee, scoring.noised_values())?;
            calibration.encoding(Scale::FIRST, cohort, clients).noise()
        });
        EvaluationSpec {
            version: model.version,
            scoring,
            binding: scoring.binding(&task.name, &model, &task.train),
            secure: task.secure,
            noised: noise.map(|noise| Noised { cohort, noise }),
        }
    }
}

/// How a version is scored in one sum. New settings do not wait for such a sum, so it has its own.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct EvaluationSpec {
    pub version: u32,
    pub scoring: Scoring,
    /// The sums that share it are added up.
    #[serde(rename = "subject")]
    pub binding: Digest,
    pub secure: Secure,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    noised: Option<Noised>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Noised {
    /// The seed of the rotation.
    cohort: CohortId,
    noise: Noise,
}

impl EvaluationSpec {
    pub fn is_noised(&self) -> bool {
        self.noised.is_some()
    }

    /// `None` without noise. With it, the scoring's limits make the clipping norm 1.
    pub fn encoding(&self) -> Option<Encoding> {
        let (Noised { cohort, noise }, values) =
            (self.noised?, self.scoring.noised_values() as u32);
        let sketch = Sketch { seed: cohort.0, kept: values, statistics: 0 };
        Encoding::new(32, 1.0, values, Some(sketch))?.with_noise(noise)
    }

    pub fn layout(&self) -> Layout {
        self.encoding().map_or(self.scoring.layout(), Encoding::layout)
    }

    /// What a cohort's keys depend on.
    pub fn terms_binding(&self, task: &str) -> Digest {
        cohort_binding(task, self.version, self.binding, self.encoding())
    }

    /// The aggregator's own noise is added here, so each sum must be read only once.
    pub fn read(&self, sum: &Vector, clients: u32) -> Totals {
        match self.encoding() {
            Some(encoding) => Totals::read_noised(self.scoring, encoding, sum, clients)
                .expect("the encoding was made for the scoring"),
            None => Totals::read(self.scoring, sum, clients),
        }
    }
}
