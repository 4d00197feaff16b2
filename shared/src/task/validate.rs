//! The rules on a task's values.

use std::time::Duration;

use super::{Task, TaskError};
use crate::secagg::{Fraction, MAX_CLIENTS, MIN_CLIENTS};

const MAX_NAME: usize = 64;
const TIMES: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(100)..=Duration::from_secs(7 * 86_400);

pub(super) fn require(holds: bool, key: &str, problem: impl Into<String>) -> Result<(), TaskError> {
    holds.then_some(()).ok_or_else(|| TaskError::value(key, problem))
}

impl Task {
    pub(super) fn validate(&self) -> Result<(), TaskError> {
        require(!self.name.is_empty(), "name", "is required")?;
        require(!self.model.is_empty(), "model", "is required")?;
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
        self.validate_data()?;
        self.validate_cohorts()
    }

    fn validate_cohorts(&self) -> Result<(), TaskError> {
        let (least, most) = (self.round.min_clients, self.round.clients);
        let between =
            |limit: &dyn std::fmt::Display| format!("must be between {MIN_CLIENTS} and {limit}");
        require(
            (MIN_CLIENTS..=MAX_CLIENTS).contains(&most),
            "round.clients",
            between(&MAX_CLIENTS),
        )?;
        let limit = format!("`round.clients`, which is {most}");
        require((MIN_CLIENTS..=most).contains(&least), "round.min_clients", between(&limit))?;

        let (dropout, collusion) = (self.secure.max_dropout, self.secure.max_collusion);
        for (key, share) in [("secure.max_dropout", dropout), ("secure.max_collusion", collusion)] {
            require(Fraction::new(share).is_some(), key, "must be at least 0 and below 1")?;
        }
        match (least..=most).find(|&clients| self.sizing(clients).is_none()) {
            Some(clients) => Err(TaskError::value(
                "secure.max_dropout",
                format!(
                    "of {dropout} with `secure.max_collusion` of {collusion} leaves no safe threshold for a cohort \
                     of {clients}; lower one of them, or change `round.min_clients` and `round.clients`"
                ),
            )),
            None => Ok(()),
        }
    }
}
