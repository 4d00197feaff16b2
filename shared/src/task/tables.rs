//! The task file's `[tables.NAME]`, which make embedding parameters into tables with 64-bit keys.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::TaskError;
use super::error::require;
use crate::Digest;
use crate::table::{Initializer, short_name};

/// A shard's size where the task does not say how many rows it holds.
const SHARD_BYTES: usize = 128 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct TableSettings {
    pub initializer: Distribution,
    /// `None`: 0.1, or for Xavier's a gain of 1.
    pub scale: Option<f64>,
    pub seed: u32,
    pub optimizer: RowOptimizer,
    /// `None`: the optimizer's own.
    pub learning_rate: Option<f64>,
    /// For the two Adams, β₁.
    pub momentum: f64,
    pub beta2: f64,
    pub epsilon: f64,
    /// These three are FTRL's.
    pub beta: f64,
    pub l1: f64,
    pub l2: f64,
    /// Sizes a run's first uploads. From then on they follow the cohorts.
    pub rows_per_client: u32,
    /// A shard that grows past this is split.
    pub shard_rows: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Distribution {
    Uniform,
    Normal,
    Xavier,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum RowOptimizer {
    Sgd,
    Momentum,
    Adagrad,
    Adam,
    #[serde(alias = "lazyadam", alias = "lazy_adam")]
    LazyAdam,
    Ftrl,
}

impl Default for TableSettings {
    fn default() -> Self {
        Self {
            initializer: Distribution::Normal,
            scale: None,
            seed: 0,
            optimizer: RowOptimizer::Sgd,
            learning_rate: None,
            momentum: 0.9,
            beta2: 0.999,
            epsilon: 1e-8,
            beta: 0.0,
            l1: 0.0,
            l2: 0.0,
            rows_per_client: 100,
            shard_rows: None,
        }
    }
}

impl TableSettings {
    /// An adaptive optimizer moves each value by up to about its rate, whatever the update.
    pub fn rate(&self) -> f64 {
        self.learning_rate.unwrap_or(match self.optimizer {
            RowOptimizer::Sgd | RowOptimizer::Momentum => 1.0,
            RowOptimizer::Adagrad | RowOptimizer::Ftrl => 0.1,
            RowOptimizer::Adam | RowOptimizer::LazyAdam => 0.01,
        })
    }

    fn spread(&self) -> f64 {
        self.scale.unwrap_or(if self.initializer == Distribution::Xavier { 1.0 } else { 0.1 })
    }

    /// Writes the defaults in, so that those of a later release cannot change a stored task.
    pub(super) fn fill(&mut self) {
        (self.scale, self.learning_rate) = (Some(self.spread()), Some(self.rate()));
    }

    pub fn most_shard_rows(&self, row_bytes: usize) -> usize {
        self.shard_rows.map_or(SHARD_BYTES / row_bytes, |rows| rows as usize)
    }

    /// Tables with one seed still differ by their names.
    pub fn initializer(&self, name: &str, dim: usize) -> Initializer {
        let scale = match self.initializer {
            // Glorot's bound with both fans the row's length, since the rows are past counting.
            Distribution::Xavier => self.spread() * (3.0 / dim as f64).sqrt(),
            _ => self.spread(),
        };
        let Digest(hash) = Digest::of_parts(
            "covey rows",
            &[short_name(name).as_bytes(), &self.seed.to_le_bytes()],
        );
        Initializer {
            is_normal: self.initializer == Distribution::Normal,
            scale: scale as f32,
            seed: u64::from_le_bytes(hash.as_chunks().0[0]),
        }
    }

    pub(super) fn validate(&self, name: &str) -> Result<(), TaskError> {
        use RowOptimizer::{Adagrad, Adam, Ftrl, LazyAdam, Momentum};
        let check =
            |holds, key, problem: &str| require(holds, &format!("tables.{name}.{key}"), problem);
        for (key, number) in [("learning_rate", self.rate()), ("epsilon", self.epsilon)] {
            check(number > 0.0 && (number as f32).is_normal(), key, "must be a positive number")?;
        }
        for (key, decay) in [("momentum", self.momentum), ("beta2", self.beta2)] {
            check((0.0..1.0).contains(&decay), key, "must be at least 0 and below 1")?;
        }
        for (key, number) in
            [("scale", self.spread()), ("beta", self.beta), ("l1", self.l1), ("l2", self.l2)]
        {
            check((0.0..=1e6).contains(&number), key, "must be between 0 and 1,000,000")?;
        }
        check(self.rows_per_client > 0, "rows_per_client", "must be at least 1")?;
        check(self.shard_rows != Some(0), "shard_rows", "must be at least 1")?;

        let usual = Self::default();
        for (key, is_set, users) in [
            ("momentum", self.momentum != usual.momentum, &[Momentum, Adam, LazyAdam][..]),
            ("beta2", self.beta2 != usual.beta2, &[Adam, LazyAdam]),
            ("epsilon", self.epsilon != usual.epsilon, &[Adagrad, Adam, LazyAdam]),
            ("beta", self.beta != usual.beta, &[Ftrl]),
            ("l1", self.l1 != usual.l1, &[Ftrl]),
            ("l2", self.l2 != usual.l2, &[Ftrl]),
        ] {
            let problem =
                format!("has an effect only with the optimizers {}", serde_json::json!(users));
            check(!is_set || users.contains(&self.optimizer), key, &problem)?;
        }
        Ok(())
    }
}
