//! The task file's `[server]` and `[schedule]`, which say how a task learns.

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::TaskError;
use super::error::require;

/// What the aggregator does with a round's mean update (Reddi et al. 2021).
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(from = "GivenServer")]
pub struct Server {
    pub optimizer: ServerOptimizer,
    pub learning_rate: f64,
    /// For the adaptive optimizers, β₁.
    pub momentum: f64,
    pub beta2: f64,
    pub tau: f64,
    /// How many of the latest versions keep their weights. `None`: all.
    pub keep_versions: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ServerOptimizer {
    #[default]
    FedAvg,
    Momentum,
    Adam,
    Yogi,
    Adagrad,
}

/// [`Server`] as it is written, where the defaults depend on the optimizer.
#[derive(Default, Deserialize)]
#[serde(default)]
struct GivenServer {
    optimizer: ServerOptimizer,
    learning_rate: Option<f64>,
    momentum: Option<f64>,
    beta2: Option<f64>,
    tau: Option<f64>,
    keep_versions: Option<u32>,
}

impl From<GivenServer> for Server {
    fn from(given: GivenServer) -> Self {
        // An adaptive optimizer moves each weight by up to about its rate, whatever the update.
        let (learning_rate, momentum) = match given.optimizer {
            ServerOptimizer::FedAvg => (1.0, 0.0),
            ServerOptimizer::Momentum => (1.0, 0.9),
            ServerOptimizer::Adam | ServerOptimizer::Yogi => (0.01, 0.9),
            ServerOptimizer::Adagrad => (0.01, 0.0),
        };
        Self {
            optimizer: given.optimizer,
            learning_rate: given.learning_rate.unwrap_or(learning_rate),
            momentum: given.momentum.unwrap_or(momentum),
            beta2: given.beta2.unwrap_or(0.99),
            tau: given.tau.unwrap_or(1e-3),
            keep_versions: given.keep_versions,
        }
    }
}

impl Server {
    /// For a helper's task that states no rate. A visitor with few examples takes a single step, and
    /// averaging those at the usual rate learns next to nothing from thousands of visitors. With so
    /// small a τ, Adam's steps do not depend on the size of the updates.
    pub(super) fn for_visitors(self) -> Self {
        let (optimizer, keep_versions) = (ServerOptimizer::Adam, self.keep_versions);
        GivenServer { optimizer, tau: Some(1e-6), keep_versions, ..GivenServer::default() }.into()
    }

    pub(super) fn validate(&self) -> Result<(), TaskError> {
        let Server { optimizer, momentum, beta2, tau, .. } = *self;
        for (key, decay) in [("server.momentum", momentum), ("server.beta2", beta2)] {
            require((0.0..1.0).contains(&decay), key, "must be at least 0 and below 1")?;
        }
        require(
            momentum == 0.0 || optimizer != ServerOptimizer::FedAvg,
            "server.momentum",
            "has no effect on \"fedavg\"; set `server.optimizer` to \"momentum\"",
        )?;
        // The second moment starts at its square, and is stored as a float32.
        let usable = tau > 0.0 && ((tau * tau) as f32).is_normal();
        require(usable, "server.tau", "must be a positive number, such as 0.001")
    }
}

impl Default for Server {
    fn default() -> Self {
        GivenServer::default().into()
    }
}

/// How a learning rate changes from round to round.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Schedule {
    pub decay: Decay,
    /// What the rate has been multiplied by, `rounds` rounds after the warm-up.
    pub factor: f64,
    /// `None`: the task's rounds that follow the warm-up.
    pub rounds: Option<u32>,
    pub warmup: u32,
    #[serde(skip_serializing_if = "Learner::is_usual")]
    pub applies_to: Learner,
}

/// Whose learning rate a schedule changes. Clipping undoes a change of the clients' rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Learner {
    Clients,
    Server,
}

impl Learner {
    fn is_usual(&self) -> bool {
        *self == Self::Clients
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Decay {
    None,
    Linear,
    Cosine,
    Exponential,
    Step,
}

impl Default for Schedule {
    fn default() -> Self {
        Self {
            decay: Decay::None,
            factor: 0.1,
            rounds: None,
            warmup: 0,
            applies_to: Learner::Clients,
        }
    }
}

impl Schedule {
    pub(super) fn factor_of(&self, learner: Learner, round: u32) -> f64 {
        if learner == self.applies_to { self.multiplier(round.max(1)) } else { 1.0 }
    }

    fn multiplier(&self, round: u32) -> f64 {
        if round <= self.warmup {
            return f64::from(round) / f64::from(self.warmup);
        }
        let periods = f64::from(round - self.warmup - 1) / f64::from(self.rounds.unwrap_or(1));
        let towards_factor = |left: f64| self.factor + (1.0 - self.factor) * left;
        match self.decay {
            Decay::None => 1.0,
            Decay::Linear => towards_factor(1.0 - periods.min(1.0)),
            Decay::Cosine => towards_factor((1.0 + (PI * periods.min(1.0)).cos()) / 2.0),
            Decay::Exponential => self.factor.powf(periods),
            Decay::Step => self.factor.powf(periods.floor()),
        }
    }

    /// It is stored so, and a run whose `rounds` alone are changed keeps its rates.
    pub(super) fn fill(&mut self, task_rounds: Option<u32>) {
        if !matches!(self.decay, Decay::None | Decay::Step) && self.rounds.is_none() {
            self.rounds = task_rounds.map(|all| all.saturating_sub(self.warmup).max(1));
        }
    }

    pub(super) fn validate(&self, task_rounds: Option<u32>) -> Result<(), TaskError> {
        let Schedule { decay, factor, rounds, warmup, .. } = *self;
        require((0.0..=1.0).contains(&factor), "schedule.factor", "must be between 0 and 1")?;
        require(rounds != Some(0), "schedule.rounds", "must be at least 1")?;
        if decay == Decay::None {
            let is_unused = rounds.is_none() && factor == Schedule::default().factor;
            let problem = "must be \"linear\", \"cosine\", \"exponential\" or \"step\" for \
                           `schedule.factor` and `schedule.rounds` to have an effect";
            return require(is_unused, "schedule.decay", problem);
        }
        let problem = "is required for \"step\", and in a task without `rounds`";
        require(rounds.is_some(), "schedule.rounds", problem)?;
        let last = task_rounds.unwrap_or(u32::MAX);
        require(
            factor > 0.0 || last <= warmup || self.multiplier(last) > 0.0,
            "schedule.factor",
            "of 0 brings the learning rate to 0 before the task ends",
        )
    }
}
