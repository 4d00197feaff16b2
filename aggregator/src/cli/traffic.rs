//! What `covey check --visitors` says a site's traffic can do for a task.

use covey_shared::task::{Calibration, MAX_ROUND, Period, Task};
use indicatif::HumanCount;
use serde::Serialize;

use super::digits::counted;
use crate::output::word;

const DAY: f64 = 86_400.0;
/// The seconds that a visitor is taken to stay.
const VISIT: f64 = 40.0;

/// Times are means, in seconds, for visitors who arrive evenly and each contribute once.
#[derive(Default, Serialize)]
pub struct Traffic {
    visitors: u32,
    /// Without a helper, how many are on the site at once.
    online: Option<f64>,
    /// For statistics, until there are enough reports for a result. `None`: it would never fill.
    round_seconds: Option<f64>,
    /// Of all the task's `rounds`.
    task_seconds: Option<f64>,
    evaluation_seconds: Option<f64>,
    /// What the noise would allow if each round took a day's visitors.
    max_parameters_daily: Option<u64>,
    window_reports: Option<f64>,
    #[serde(skip)]
    pub warnings: Vec<String>,
}

impl Traffic {
    pub fn new(task: &Task, calibration: Option<Calibration>, visitors: u32) -> Self {
        let rate = f64::from(visitors) / DAY;
        let window = task.statistics.as_ref().and_then(|statistics| statistics.window);
        let mut this = Self {
            visitors,
            window_reports: window.map(|Period(time)| rate * time.as_secs_f64()),
            ..Self::default()
        };
        let fewest = task.round.min_clients;
        let Some(helper) = &task.helper else {
            let online = rate * VISIT;
            let members = online.min(task.round.largest_cohort().into());
            this.online = Some(online);
            if online < f64::from(fewest) {
                this.window_reports = None;
                this.warnings.push(format!(
                    "a cohort needs {fewest} visitors online together, and will seldom have them; \
                     with `[helper]`, each visitor uploads once and leaves"
                ));
            } else if members < f64::from(task.round.largest_cohort()) {
                this.set_round(task, task.round.deadline.as_secs_f64());
            } else {
                this.set_round(task, f64::from(task.round.clients) / rate);
            }
            return this;
        };

        let share = task.evaluation_share();
        // With a single participation, those who evaluate do not train.
        let is_either = task.privacy.is_some_and(|privacy| privacy.max_participations == 1);
        let own_rate = if is_either { rate * (1.0 - share) } else { rate };
        let deadline = task.round.deadline.as_secs_f64();
        let mut fill = |section: &str, (least, full): (u32, u32), rate: f64| {
            let [enough, full] = [least, full].map(|reports| f64::from(reports) / rate);
            if enough > helper.expiry.as_secs_f64() {
                this.warnings.push(format!(
                    "a batch expires after {}, before it has the {least} reports of \
                     `{section}.min_clients`, and its reports then count for nothing; raise \
                     `helper.expiry`",
                    word(Period(helper.expiry))
                ));
                return None;
            }
            Some(full.min(enough.max(deadline)))
        };
        let round = fill("round", (fewest, task.round.clients), own_rate);
        let scores = task.evaluation_batch();
        let evaluation =
            (share > 0.0).then(|| fill("evaluate", (scores.least, scores.full), rate * share));
        this.evaluation_seconds = evaluation.flatten();
        round.inspect(|&seconds| this.set_round(task, seconds));
        if let Some(reports) = this.window_reports.filter(|&reports| reports < f64::from(fewest)) {
            this.round_seconds = None;
            this.warnings.push(format!(
                "a window gets about {reports:.0} reports, and has no result with fewer than \
                 {fewest}; make `statistics.window` longer"
            ));
        }
        let daily = ((own_rate * DAY).round() as u32).min(MAX_ROUND);
        let is_larger = task.statistics.is_none() && daily > task.round.clients;
        this.max_parameters_daily =
            calibration.filter(|_| is_larger).and_then(|noise| noise.max_parameters(daily));
        this
    }

    fn set_round(&mut self, task: &Task, seconds: f64) {
        self.round_seconds = Some(seconds);
        self.task_seconds = task.rounds.map(|rounds| seconds * f64::from(rounds));
    }

    pub fn to_text(&self, task: &Task) -> String {
        let what = if task.statistics.is_some() { "a result" } else { "a round" };
        let online = |online| format!("With visits of {VISIT} s, {online:.1} are online at once");
        let all = self.task_seconds.zip(task.rounds).filter(|&(_, rounds)| rounds > 1);
        let lines = [
            Some(format!("Traffic     {} visitors a day, who each contribute once", HumanCount(self.visitors.into()))),
            self.online.map(online),
            self.round_seconds.map(|seconds| {
                let all = all.map(|(all, rounds)| format!(", and {} for all {rounds}", roughly(all)));
                format!("It takes about {} for {what}{}", roughly(seconds), all.unwrap_or_default())
            }),
            self.evaluation_seconds.map(|seconds| format!("It takes about {} for an evaluation", roughly(seconds))),
            self.window_reports.map(|reports| format!("A window gets about {} reports", HumanCount(reports.round() as u64))),
            self.max_parameters_daily.map(|values| {
                format!("With a day's visitors in each round, the noise would allow about {} trained values", HumanCount(values))
            }),
        ];
        Vec::from_iter(lines.into_iter().flatten()).join("\n            ")
    }
}

/// In the largest unit of which there are at least two.
fn roughly(seconds: f64) -> String {
    let units = [("day", DAY), ("hour", 3600.0), ("minute", 60.0)];
    let (unit, length) =
        units.into_iter().find(|(_, length)| seconds >= 2.0 * length).unwrap_or(("second", 1.0));
    counted((seconds / length).round().max(1.0) as u64, unit)
}
