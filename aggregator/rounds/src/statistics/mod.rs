//! The aggregator's side of a task with `[statistics]`: what it asks of clients in each window, and
//! what their sums say. Clients gather as they do for an evaluation, with a window for a version.

mod cell;
mod errors;
mod results;
mod summary;
#[cfg(test)]
mod tests;
mod totals;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use covey_shared::encoding::{Encoding, Scale, Sketch};
use covey_shared::privacy::Noise;
use covey_shared::statistics::{StatisticsPlan, StatisticsQuery, Strings};
use covey_shared::task::{Calibration, Period, Secure, Task};
use covey_shared::vector::Layout;
use covey_shared::weights::Shape;
use covey_shared::{Code, CohortId, Digest, Refusal};
use serde::{Deserialize, Serialize};

pub use self::results::Results;
pub use self::summary::Summary;
pub use self::totals::Totals;

/// Refuses what only a task with a model can do.
pub fn need_model(task: &Task) -> Result<(), Refusal> {
    task.statistics.as_ref().map_or(Ok(()), |_| Err(no_model(task)))
}

pub(crate) fn no_model(Task { name, .. }: &Task) -> Refusal {
    Code::NoModel.because(format!(
        "task {name:?} has no model: it gathers [statistics], which clients send with \
         `client.report`"
    ))
}

pub fn no_statistics(task: &Task) -> Refusal {
    Code::NoStatistics
        .because(format!("task {:?} trains a model, and has no [statistics]", task.name))
}

/// What one run of a task asks, under its present settings.
pub struct StatisticsJob {
    task: Arc<Task>,
    pub(crate) run: u32,
    period: Option<Period>,
    calibration: Option<Calibration>,
    numbers: u32,
    /// Of the first window.
    plan: StatisticsPlan,
}

impl StatisticsJob {
    /// `None` for a task that has a model. The task must have passed its checks.
    pub fn of(task: Arc<Task>, run: u32) -> Option<Self> {
        let statistics = task.statistics.as_ref()?;
        let query = StatisticsQuery::of(statistics);
        let calibration = Calibration::of(&task, &Shape::NONE).expect("its noise was checked");
        let plan = StatisticsPlan {
            window: 0,
            query: query.to_json(),
            strings: statistics.strings(),
            heartbeat: task.round.step_timeout / 3,
            privacy: calibration.map(Calibration::guarantee),
            sizes: Some(task.evaluation_sizes()),
            helper: None,
        };
        let (period, numbers) = (statistics.window, query.numbers() as u32);
        Some(Self { task, run, period, calibration, numbers, plan })
    }

    /// The open window, and how much is left of it. Windows are counted from 1970.
    pub fn window(&self, now: SystemTime) -> (u32, Option<Duration>) {
        let Some(Period(period)) = self.period else { return (0, None) };
        let now = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let window = (now.as_secs() / period.as_secs()) as u32;
        (window, Some((period * (window + 1)).saturating_sub(now)))
    }

    pub fn plan(&self, window: u32) -> StatisticsPlan {
        StatisticsPlan { window, ..self.plan.clone() }
    }

    pub fn spec(&self, window: u32, cohort: CohortId, clients: u32) -> StatisticsSpec {
        let noised = self.calibration.map(|noise| noise.encoding(Scale::FIRST, cohort, clients));
        StatisticsSpec {
            run: self.run,
            window,
            cohort,
            binding: self.plan(window).binding(&self.task.name, noised),
            secure: self.task.secure,
            numbers: self.numbers,
            strings: self.plan.strings,
            noise: noised.and_then(Encoding::noise),
        }
    }
}

/// How one cohort reports. New settings do not wait for such a cohort, so it has its own.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct StatisticsSpec {
    pub run: u32,
    pub window: u32,
    cohort: CohortId,
    #[serde(rename = "subject")]
    pub binding: Digest,
    pub secure: Secure,
    numbers: u32,
    strings: Strings,
    noise: Option<Noise>,
}

impl StatisticsSpec {
    /// `None` without noise. With it, the query's scales make the clipping norm 1.
    pub fn encoding(&self) -> Option<Encoding> {
        let sketch = Sketch { seed: self.cohort.0, kept: self.numbers, statistics: 0 };
        Encoding::new(32, 1.0, self.numbers, Some(sketch))?.with_noise(self.noise?)
    }

    pub fn layout(&self) -> Layout {
        self.encoding().map_or(self.strings.layout(self.numbers as usize), Encoding::layout)
    }

    /// Of the noise in a count, when so many `clients` are in the sum.
    pub fn count_variance(&self, query: &StatisticsQuery, clients: u32) -> Option<f64> {
        let noise = self.noise?;
        let count = noise.steps * query.measures.first()?.parts.first()?.scale;
        Some(noise.variance_in_sum(clients) / (count * count))
    }
}
