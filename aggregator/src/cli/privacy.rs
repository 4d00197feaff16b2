//! What the command line says of a task's differential privacy.

use covey_shared::privacy::{DpGuarantee, Mechanism, Spent};
use covey_shared::task::{Calibration, Task};
use indicatif::HumanCount;
use serde::Serialize;

use super::digits::counted;

/// Whose participations are counted together.
#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
enum Unit {
    Subject,
    BrowserProfile,
}

/// What follows from `[privacy]`, before anything runs.
#[derive(Serialize)]
pub struct Outlook {
    epsilon: f64,
    delta: f64,
    unit: Unit,
    max_participations: u32,
    mechanism: Mechanism,
    noise_multiplier: f64,
    noise_to_signal: f64,
    /// With a helper, the largest model that the noise allows.
    #[serde(skip_serializing_if = "Option::is_none")]
    max_parameters: Option<u64>,
    /// In how many of them a client can count.
    #[serde(skip_serializing_if = "Option::is_none")]
    windows: Option<u32>,
}

impl Outlook {
    pub fn new(task: &Task, calibration: Calibration, has_tokens: bool) -> Self {
        let guarantee @ DpGuarantee { mechanism, delta, max_participations, .. } =
            calibration.guarantee();
        let statistics = task.statistics.as_ref();
        Self {
            epsilon: guarantee.epsilon(),
            delta,
            unit: if has_tokens { Unit::Subject } else { Unit::BrowserProfile },
            max_participations,
            mechanism,
            noise_multiplier: calibration.multiplier(),
            noise_to_signal: calibration.noise_to_signal(task.round.clients),
            max_parameters: calibration
                .max_parameters(task.round.clients)
                .filter(|_| statistics.is_none()),
            windows: statistics.and_then(|own| own.window).map(|_| max_participations),
        }
    }

    pub fn to_text(&self) -> String {
        self.with_effect(&format!(
            "{:.2} times the largest sum of a full round",
            self.noise_to_signal
        ))
    }

    /// Ends with what the noise amounts to.
    pub fn with_effect(&self, effect: &str) -> String {
        let Self { delta, max_participations, noise_multiplier, .. } = self;
        let unit = match self.unit {
            Unit::Subject => "a token's subject, which the server and its devices count",
            Unit::BrowserProfile => {
                "only a browser profile, which counts itself; with tokens (--jwt-secret), a token's subject"
            }
        };
        let source = match self.mechanism {
            Mechanism::Distributed => "the clients",
            Mechanism::Central => "the server, which sees the exact sum",
            Mechanism::Helper => "the helper and again by the server",
        };
        let model = self.max_parameters.map(|values| {
            format!("\nModel size  this noise allows about {} trained values", HumanCount(values))
        });
        let windows = self.windows.map(|windows| {
            format!(
                "\nBudget      covers {} of a client, who then reports no more",
                counted(windows, "window")
            )
        });
        format!(
            "Privacy     epsilon {} at delta {delta:e}, over a client's {}\n\
             Unit        {unit}\n\
             Noise       multiplier {noise_multiplier:.4}, added by {source}; {effect}{}",
            rounded_up(self.epsilon),
            counted(*max_participations, "participation"),
            model.or(windows).unwrap_or_default()
        )
    }
}

pub fn spent_text(spent: Spent) -> String {
    let Spent { delta, participations, unnoised_cohorts, .. } = spent;
    let Some(epsilon) = spent.epsilon.map(rounded_up) else {
        return format!(
            "Privacy: no bound holds, because {} had no noise.",
            counted(unnoised_cohorts, "cohort")
        );
    };
    let most =
        spent.max_epsilon.map(|most| format!(" of {}", rounded_up(most))).unwrap_or_default();
    format!(
        "Privacy spent: epsilon {epsilon}{most} at delta {delta:e}, in at most {} of a client.",
        counted(participations, "participation")
    )
}

fn rounded_up(epsilon: f64) -> f64 {
    (epsilon * 1000.0).ceil() / 1000.0
}
