//! What a task with `[privacy]` or `[helper]` leaves out follows from those, so that it learns as it is.

use std::cmp::min;

use super::{Calibration, Round, Server, Task, TaskError, USUAL_BATCH};
use crate::policy::MIN_SUM;
use crate::privacy::Privacy;
use crate::secagg::{DEFAULT_MIN_CLIENTS, MAX_CLIENTS, smallest_sum};
use crate::training::Training;
use crate::weights::Shape;

const CLIENTS: &str = "round.clients";
const FEWEST: &str = "round.min_clients";
const NORM: &str = "privacy.clip_norm";
const QUANTILE: &str = "privacy.clip_quantile";
const RECORDS: &str = "statistics.max_records";
const OPTIMIZER: &str = "server.optimizer";
/// With any of these stated, the server's optimizer is not derived.
pub(super) const OF_STEP: [&str; 6] = [
    "train.learning_rate",
    OPTIMIZER,
    "server.learning_rate",
    "server.momentum",
    "server.beta2",
    "server.tau",
];

/// The noise's length over the longest sum of the updates, in the smallest round. It leaves room
/// for the noise to differ a little with the round's size.
const NOISE_TO_SIGNAL: f64 = 0.95;
/// A full round over the smallest.
const SPARE: f64 = 1.25;

impl Task {
    /// Notes which keys are to be derived, among those that the file's `table` lacks.
    pub(super) fn note_left_out(&mut self, table: &toml::Table) {
        let is_left_out = |path: &&str| {
            let (section, key) = path.split_once('.').expect("each has a section");
            table.get(section).and_then(|section| section.get(key)).is_none()
        };
        if is_left_out(&FEWEST) {
            self.round.min_clients = smallest_sum(self.round.clients);
        }
        if self.privacy.is_none() && self.helper.is_none() {
            return;
        }
        let mut keys = Vec::from_iter([CLIENTS, FEWEST].into_iter().filter(is_left_out));
        // With a stated multiplier, the votes on the norm would raise epsilon.
        let may_adapt =
            self.privacy.is_some_and(|own| own.epsilon.is_some()) && self.statistics.is_none();
        if may_adapt && [NORM, QUANTILE].iter().all(is_left_out) {
            keys.extend([NORM, QUANTILE]);
        }
        let has_helper = self.helper.is_some();
        let is_noised_by_helper = has_helper && self.privacy.is_some();
        if is_noised_by_helper && keys.contains(&NORM) && OF_STEP.iter().all(is_left_out) {
            keys.push(OPTIMIZER);
            self.server = self.server.for_visitors();
        }
        if let Some(statistics) = self.statistics.as_mut().filter(|_| is_noised_by_helper) {
            keys.extend(statistics.max_records.is_none().then_some(RECORDS));
            statistics.max_records.get_or_insert(1);
        }
        self.derived = keys.into_iter().map(String::from).collect();
        if self.derives(CLIENTS) {
            let usual = if has_helper { USUAL_BATCH } else { self.round.clients };
            self.round.clients = usual.max(self.round.min_clients);
        }
        // Nobody waits for a batch to fill, so its deadline need not cut it short.
        if self.derives(FEWEST) && has_helper {
            self.round.min_clients = self.round.clients;
        }
    }

    fn derives(&self, key: &str) -> bool {
        self.derived.iter().any(|derived| derived == key)
    }

    /// Gives the derived keys their values, for a model of this shape.
    pub fn derive(mut self, shape: &Shape) -> Result<Self, TaskError> {
        if self.derives(NORM) {
            // About the length of a few steps. A norm that starts far too high fills the model
            // with noise before it has come down.
            let is_adam = self.train.optimizer.starts_with("adam");
            let step = if is_adam { (shape.len() as f64).sqrt() } else { 10.0 };
            let clip_norm = (step * self.train.learning_rate).clamp(1e-9, 1.0);
            let adaptive = |own| Privacy { clip_norm, clip_quantile: Some(0.5), ..own };
            self.privacy = self.privacy.map(adaptive);
        }
        if self.helper.is_none() && (self.derives(CLIENTS) || self.derives(FEWEST)) {
            self.size_rounds(shape)?;
        }
        self.validate().map(|()| self)
    }

    fn size_rounds(&mut self, shape: &Shape) -> Result<(), TaskError> {
        let Some(noise) = Calibration::unchecked(self, shape)? else { return Ok(()) };
        let fewest =
            |holds: &dyn Fn(u32) -> bool| (DEFAULT_MIN_CLIENTS..=MAX_CLIENTS).find(|&n| holds(n));
        let audible = fewest(&|clients| noise.noise_to_signal_in_one(clients) <= NOISE_TO_SIGNAL);
        let accepted = fewest(&|clients| noise.survivors(clients) >= MIN_SUM);
        let enough = audible.zip(accepted).map(|(audible, accepted)| audible.max(accepted));

        if self.derives(CLIENTS) {
            let clients = match (enough, self.round.cohort_size) {
                (Some(enough), size) if size.is_none_or(|size| size >= enough) => {
                    let full = (SPARE * f64::from(enough)).ceil() as u32;
                    min(full, size.unwrap_or(MAX_CLIENTS))
                }
                // Each cohort brings the whole noise, so the ratio falls with the root of their number.
                (_, Some(size)) => {
                    let cohorts = (noise.noise_to_signal_in_one(size) / NOISE_TO_SIGNAL).powi(2);
                    size.saturating_mul(cohorts.ceil() as u32)
                }
                (_, None) => u32::MAX,
            };
            if clients > super::round::MAX_ROUND {
                let problem = "is left out, and no round is large enough for the updates to stand \
                               out from this noise; train fewer values, raise `privacy.epsilon`, \
                               lower `privacy.max_participations`, or state it";
                return Err(TaskError::value(CLIENTS, problem));
            }
            let at_once = self.round.concurrency.unwrap_or(u32::MAX);
            self.round.clients = clients.min(at_once).max(self.round.min_clients);
        }
        if self.derives(FEWEST) {
            let Round { clients, cohort_size, .. } = self.round;
            let cohort = clients / clients.div_ceil(cohort_size.unwrap_or(clients));
            // Where even a full cohort is too small for a default client, only the noise counts.
            let wanted = enough.filter(|&enough| enough <= cohort).or(audible);
            self.round.min_clients =
                wanted.unwrap_or(cohort).min(cohort).max(smallest_sum(clients));
        }
        Ok(())
    }

    /// The task with the plain defaults in place of what was derived. Unlike the derived values,
    /// this changes only when its file does.
    pub fn as_written(&self) -> Self {
        let (mut written, round) = (self.clone(), Round::default());
        // With a helper, the sizes follow from the file alone.
        if self.derives(CLIENTS) && self.helper.is_none() {
            written.round.clients = round.clients;
        }
        if self.derives(FEWEST) && self.helper.is_none() {
            written.round.min_clients = smallest_sum(written.round.clients);
        }
        if self.derives(NORM) {
            let Privacy { clip_norm, clip_quantile, .. } = Privacy::default();
            written.privacy = self.privacy.map(|own| Privacy { clip_norm, clip_quantile, ..own });
        }
        Self { derived: Vec::new(), ..written }
    }

    /// The task as JSON, with nulls for the keys that new settings derive anew.
    pub(super) fn stated(&self) -> serde_json::Value {
        let mut keys = Vec::from_iter(self.derived.iter().map(String::as_str));
        // A task that gains `[privacy]` or `[helper]` has no record of what it left out.
        let (own, plain) = (&self.round, Round::default());
        if self.privacy.is_none() && self.helper.is_none() {
            keys.extend((own.clients == plain.clients).then_some(CLIENTS));
            keys.extend((own.min_clients == smallest_sum(own.clients)).then_some(FEWEST));
        }
        let has_plain_step = self.train.learning_rate == Training::default().learning_rate
            && Server { keep_versions: None, ..self.server } == Server::default();
        if self.derives(OPTIMIZER)
            || has_plain_step && self.helper.as_ref().and(self.privacy).is_none()
        {
            keys.extend(OF_STEP);
        }
        let mut settings = serde_json::json!(Self { derived: Vec::new(), ..self.clone() });
        for (section, key) in keys.iter().filter_map(|path| path.split_once('.')) {
            settings[section][key] = serde_json::Value::Null;
        }
        // JSON leaves these two out where they have their defaults.
        settings["helper"] = serde_json::json!(self.helper);
        settings["schedule"]["applies_to"] = serde_json::json!(self.schedule.applies_to);
        if self.helper.is_some() && self.privacy.is_none() {
            settings["privacy"]["mechanism"] = "none".into();
        }
        settings
    }
}
