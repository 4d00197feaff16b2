//! The rules on a task's values.

use std::time::Duration;

use super::calibration::validate_privacy;
use super::data::validate_data;
use super::error::require;
use super::round::MAX_ROUND;
use super::{HelperSettings, Mode, Round, Secure, Task, TaskError};
use crate::data::Data;
use crate::encoding::Compression;
use crate::privacy::Privacy;
use crate::secagg::{Fraction, MAX_CLIENTS, MIN_CLIENTS};
use crate::staleness::MAX_STALENESS;
use crate::statistics::{MAX_TOTALS, StatisticsQuery};
use crate::table::MAX_TABLES;
use crate::training::Training;
use crate::vector::Width;

/// Each check-in is answered with the query.
const MAX_QUERY_BYTES: usize = 200_000;
const MAX_NAME: usize = 64;
const MAX_INTERVAL: Duration = Duration::from_secs(365 * 86_400);
const TIMES: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(100)..=Duration::from_secs(7 * 86_400);

impl Task {
    pub(super) fn validate(&self) -> Result<(), TaskError> {
        require(!self.name.is_empty(), "name", "is required")?;
        self.validate_statistics()?;
        // The name is a segment of a URL, where dots alone would mean another path.
        let plain = self.name.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
        require(
            plain
                && self.name.starts_with(char::is_alphanumeric)
                && self.name.chars().count() <= MAX_NAME,
            "name",
            format!(
                "must be up to {MAX_NAME} letters, digits, `-`, `_` and `.`, and begin with a letter or digit"
            ),
        )?;

        for (key, count) in [
            ("rounds", self.rounds),
            ("train.epochs", Some(self.train.epochs)),
            ("train.batch_size", Some(self.train.batch_size)),
            ("train.max_steps", self.train.max_steps),
            ("round.max_weight", self.round.max_weight),
            ("server.keep_versions", self.server.keep_versions),
        ] {
            require(count != Some(0), key, "must be at least 1")?;
        }
        for (key, rate) in [
            ("train.learning_rate", self.train.learning_rate),
            ("server.learning_rate", self.server.learning_rate),
        ] {
            require(rate > 0.0 && (rate as f32).is_normal(), key, "must be a positive number")?;
        }
        for (key, time) in [
            ("round.deadline", self.round.deadline),
            ("round.step_timeout", self.round.step_timeout),
        ] {
            require(TIMES.contains(&time), key, "must be between \"100ms\" and \"7days\"")?;
        }
        require(
            self.round.min_interval <= MAX_INTERVAL,
            "round.min_interval",
            "must be at most \"365days\"",
        )?;
        let train = &self.train;
        require(
            (0.0..1.0).contains(&train.momentum),
            "train.momentum",
            "must be at least 0 and below 1",
        )?;
        let usable = |number: f64| number >= 0.0 && (number as f32).is_finite();
        require(
            train.weight_decay.is_none_or(usable),
            "train.weight_decay",
            "must be a number from 0",
        )?;
        let clips = train.max_grad_norm.is_none_or(|norm| usable(norm) && norm > 0.0);
        require(clips, "train.max_grad_norm", "must be a positive number")?;
        self.validate_learning()?;
        self.validate_no_graph()?;
        self.validate_tables()?;
        validate_data(&self.data)?;
        match &self.helper {
            Some(helper) => self.validate_batches(helper)?,
            None => self.validate_cohorts().and_then(|()| self.validate_mode())?,
        }
        if let Some(evaluate) = &self.evaluate {
            evaluate.validate_sizes(&self.round, self.helper.is_none().then_some(self.secure))?;
            evaluate.validate_scoring(&self.train, self.privacy.is_some())?;
        }
        validate_privacy(self)?;
        self.validate_compression()
    }

    fn validate_statistics(&self) -> Result<(), TaskError> {
        let Some(statistics) = &self.statistics else {
            return require(!self.model.is_empty(), "model", "is required");
        };
        self.refuse_training()?;
        let problem = match self.privacy {
            Some(_) => "is required with `[privacy]`, whose noise hides that many records",
            None => "applies only with `[privacy]`",
        };
        let is_paired = self.privacy.is_some() == statistics.max_records.is_some();
        let has_strings = statistics.strings().capacity > 0;
        let shown = "cannot cover \"frequent\": the server sees every string, with no noise";
        self.require_exact(has_strings, "privacy", shown)?;
        require(is_paired, "statistics.max_records", problem)?;
        statistics.validate()?;

        let query = StatisticsQuery::of(statistics);
        let problem = format!(
            "need more than {MAX_TOTALS} totals; use fewer `bins` or keys, or shorter arrays"
        );
        require(query.totals().nth(MAX_TOTALS).is_none(), "statistics.fields", problem)?;
        let problem =
            format!("takes more than {MAX_QUERY_BYTES} bytes to list its fields and keys");
        require(query.to_json().len() <= MAX_QUERY_BYTES, "statistics", problem)
    }

    /// Compares the task with what is left of it when all else has its default.
    fn refuse_training(&self) -> Result<(), TaskError> {
        let Round { clients, min_clients, deadline, step_timeout, .. } = self.round;
        let Privacy { clip_norm, clip_quantile, clip_rate, .. } = Privacy::default();
        let used = Self {
            name: self.name.clone(),
            statistics: self.statistics.clone(),
            data: Data { schema: self.data.schema.clone(), ..Data::default() },
            round: Round { clients, min_clients, deadline, step_timeout, ..Round::default() },
            secure: self.secure,
            helper: self.helper.clone(),
            derived: self.derived.clone(),
            privacy: self.privacy.map(|own| Privacy { clip_norm, clip_quantile, clip_rate, ..own }),
            ..Self::default()
        };
        let [given, used] = [self, &used].map(|task| serde_json::json!(task));
        let differing = |given: &serde_json::Value, used: &serde_json::Value| {
            let mut keys = given.as_object().filter(|_| used.is_object())?.iter();
            keys.find(|(key, value)| used[key] != **value).map(|(key, _)| key.clone())
        };
        let Some(table) = differing(&given, &used) else { return Ok(()) };
        let key = differing(&given[&table], &used[&table]).map(|key| format!("{table}.{key}"));
        let problem = "does not apply to a task with `[statistics]`, which has no model or rounds";
        Err(TaskError::value(&key.unwrap_or(table), problem))
    }

    fn validate_learning(&self) -> Result<(), TaskError> {
        self.server.validate()?;
        let Training { proximal, learning_rate, ref optimizer, .. } = self.train;
        let usable = proximal >= 0.0 && (proximal as f32).is_finite();
        require(usable, "train.proximal", "must be a number from 0")?;
        require(
            proximal * learning_rate <= 1.0 || optimizer.starts_with("adam"),
            "train.proximal",
            "times `train.learning_rate` must be at most 1, or each step overshoots the shared model",
        )?;
        self.schedule.validate(self.rounds)
    }

    fn validate_tables(&self) -> Result<(), TaskError> {
        if self.tables.is_empty() {
            return Ok(());
        }
        let problem =
            format!("may have {MAX_TABLES} tables; fields can share one, under different keys");
        require(self.tables.len() <= MAX_TABLES, "tables", problem)?;
        self.require_exact(
            true,
            "privacy",
            "cannot go with `[tables]`: the server learns which keys a cohort touched, and no noise \
             hides that. A small table can train as a dense parameter, with noise",
        )?;
        require(
            self.compression.bits.is_none() && self.compression.keep == 1.0,
            "compression",
            "can set only `download_bits` with `[tables]`, whose keys need every lane exact",
        )?;
        require(
            self.test.data.is_none(),
            "test.data",
            "cannot go with `[tables]`, which the server does not score; use `[evaluate]`",
        )?;
        self.tables.iter().try_for_each(|(name, table)| table.validate(name))
    }

    fn validate_mode(&self) -> Result<(), TaskError> {
        let round = &self.round;
        if round.mode == Mode::Sync {
            let problem = "applies only with `round.mode = \"async\"`";
            require(round.concurrency.is_none(), "round.concurrency", problem)?;
            let is_unset = round.max_staleness == Round::default().max_staleness;
            return require(is_unset, "round.max_staleness", problem);
        }
        require(
            (round.clients..=3 * MAX_ROUND).contains(&round.places()),
            "round.concurrency",
            format!(
                "must be between `round.clients`, which is {}, and {}",
                round.clients,
                3 * MAX_ROUND
            ),
        )?;
        require(
            round.max_staleness <= MAX_STALENESS,
            "round.max_staleness",
            format!("must be at most {MAX_STALENESS}"),
        )
    }

    fn validate_compression(&self) -> Result<(), TaskError> {
        let Compression { bits, keep, download_bits } = self.compression;
        require(keep > 0.0 && keep <= 1.0, "compression.keep", "must be above 0 and at most 1")?;
        let known = [8, 16, 32].contains(&download_bits);
        require(known, "compression.download_bits", "must be 8, 16 or 32")?;
        let (sum, clients) = self.largest_sum();
        let most = *Width::NARROW.end();
        let least = Compression::least_bits(clients);
        require(
            bits.is_none_or(|bits| (least..=most).contains(&bits)),
            "compression.bits",
            format!(
                "must be between {least} and {most}; with fewer, rounding would drown the sum of a {sum} of {clients}"
            ),
        )
    }

    fn validate_batches(&self, helper: &HelperSettings) -> Result<(), TaskError> {
        helper.validate()?;
        let (round, usual) = (&self.round, Round::default());
        let recent = "any number of clients train at once, each on a recent version";
        let whole = "a round is one batch, of any size";
        let alone = "a client masks its update alone, and cannot drop out once it has uploaded";
        for (key, is_unset, reason) in [
            ("round.mode", round.mode == usual.mode, recent),
            ("round.concurrency", round.concurrency.is_none(), recent),
            ("round.cohort_size", round.cohort_size.is_none(), whole),
            ("secure", self.secure == Secure::default(), alone),
        ] {
            require(is_unset, key, format!("does not apply with `[helper]`, where {reason}"))?;
        }
        require(
            self.privacy.is_some() || round.max_staleness == usual.max_staleness,
            "round.max_staleness",
            "does not apply to a helper's exact sums, whose updates must all be to one version",
        )?;
        let problem = format!("must be at most {MAX_STALENESS}");
        require(round.max_staleness <= MAX_STALENESS, "round.max_staleness", problem)?;

        let (most, work) = match self.is_dense() {
            true => (MAX_ROUND, ""),
            false => (MAX_CLIENTS, " with `[tables]` or `[statistics]`"),
        };
        let problem = format!("must be between {MIN_CLIENTS} and {most}{work}");
        require((MIN_CLIENTS..=most).contains(&round.clients), "round.clients", problem)?;
        require(
            (MIN_CLIENTS..=round.clients).contains(&round.min_clients),
            "round.min_clients",
            format!(
                "must be between {MIN_CLIENTS} and `round.clients`, which is {}",
                round.clients
            ),
        )
    }

    fn validate_cohorts(&self) -> Result<(), TaskError> {
        let round = &self.round;
        let between = |key, count: u32, most: u32, limit: String| {
            let problem = format!("must be between {MIN_CLIENTS} and {limit}");
            require((MIN_CLIENTS..=most).contains(&count), key, problem)
        };
        let (size_key, size) = match round.cohort_size {
            Some(size) => {
                between("round.cohort_size", size, MAX_CLIENTS, MAX_CLIENTS.to_string())?;
                between("round.clients", round.clients, MAX_ROUND, MAX_ROUND.to_string())?;
                if size < round.clients {
                    ("cohort_size", size)
                } else {
                    ("clients", round.clients)
                }
            }
            None => {
                let limit = format!("{MAX_CLIENTS}, or with `round.cohort_size`, {MAX_ROUND}");
                between("round.clients", round.clients, MAX_CLIENTS, limit)?;
                ("clients", round.clients)
            }
        };
        let limit = format!("`round.{size_key}`, which is {size}");
        between("round.min_clients", round.min_clients, size, limit)?;
        let (least, most) = (round.min_clients, round.largest_cohort());
        let problem = format!("would make a cohort of {most}, and the limit is {MAX_CLIENTS}");
        require(most <= MAX_CLIENTS, "round.min_clients", problem)?;

        let (dropout, collusion) = (self.secure.max_dropout, self.secure.max_collusion);
        for (key, share) in [("secure.max_dropout", dropout), ("secure.max_collusion", collusion)] {
            require(Fraction::new(share).is_some(), key, "must be at least 0 and below 1")?;
        }
        match (least..=most).find(|&clients| self.sizing(clients).is_none()) {
            Some(clients) => Err(TaskError::value(
                "secure.max_dropout",
                format!(
                    "of {dropout} with `secure.max_collusion` of {collusion} leaves no safe threshold for a cohort \
                     of {clients}; lower one of them, or change `round.min_clients` and `round.{size_key}`"
                ),
            )),
            None => Ok(()),
        }
    }
}
