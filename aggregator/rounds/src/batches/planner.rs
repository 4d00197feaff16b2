//! What a task asks of clients under its present settings, and the terms of a batch for that work.

use std::sync::Arc;
use std::time::SystemTime;

use covey_shared::batch::{Accepts, BatchId, HelperKey, Kind, PROTOCOL, Terms};
use covey_shared::evaluation::Scoring;
use covey_shared::privacy::DpGuarantee;
use covey_shared::statistics::StatisticsPlan;
use covey_shared::task::{BatchSizes, HelperSettings, Task};
use covey_shared::weights::Shape;
use covey_shared::wire::{Plan, Reply};
use covey_shared::{Digest, ENCODING_REVISION, ModelInfo};

use super::spec::{BatchSpec, Draft, since_1970};
use crate::evaluation::EvaluationJob;
use crate::spec::{RoundBase, Workload};
use crate::statistics::StatisticsJob;

/// The cost of the same `[privacy]` moves by about this much with the encoding and the sizes.
const ROUNDING_ERROR: f64 = 1.01;

/// What a new batch is to sum. The task must have such work.
#[derive(Clone, Copy)]
#[allow(clippy::large_enum_variant, reason = "an origin waits for few")]
pub enum Work {
    /// Updates to the latest version, and under noise to those before it.
    Train,
    Evaluate(ModelInfo, Scoring),
    Report {
        window: u32,
    },
}

impl Work {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Train => Kind::Training,
            Self::Evaluate(..) => Kind::Evaluation,
            Self::Report { .. } => Kind::Statistics,
        }
    }
}

pub struct Planner {
    pub task: Arc<Task>,
    shape: Arc<Shape>,
    guarantee: Option<DpGuarantee>,
    pub helper: HelperSettings,
    key: HelperKey,
    settings: Digest,
    /// `None` for a task of statistics.
    pub base: Option<RoundBase>,
    /// The digests of the plans that a new batch of training accepts, from the base's back.
    plans: Vec<Digest>,
    evaluation: Option<EvaluationJob>,
    pub statistics: Option<StatisticsJob>,
}

impl Planner {
    /// `key` is that of the task's helper.
    pub fn new(
        task: Arc<Task>,
        shape: Arc<Shape>,
        guarantee: Option<DpGuarantee>,
        key: HelperKey,
        run: u32,
    ) -> Self {
        Self {
            helper: task.helper.clone().expect("only a task with a helper has batches"),
            settings: Digest::of(serde_json::json!(*task).to_string().as_bytes()),
            evaluation: EvaluationJob::of(task.clone(), guarantee),
            statistics: StatisticsJob::of(task.clone(), run),
            base: None,
            plans: Vec::new(),
            task,
            shape,
            guarantee,
            key,
        }
    }

    /// Goes on from a version. `before` has the plans of that version or of the one before it.
    pub fn train_on(&mut self, base: RoundBase, before: Option<(u32, &[Digest])>) {
        self.base = Some(base);
        let earlier = match before {
            Some((newest, [_, earlier @ ..])) if newest == base.model.version => earlier,
            Some((newest, plans)) if newest + 1 == base.model.version => plans,
            _ => &[],
        };
        let earlier = earlier.iter().copied().take(self.task.max_staleness() as usize);
        self.plans = std::iter::once(self.plan(Work::Train).1).chain(earlier).collect();
    }

    /// Goes on from the version that a round made, or from the same one with another scale.
    pub fn advance_to(&mut self, base: RoundBase) {
        let plans = std::mem::take(&mut self.plans);
        self.train_on(base, self.base.map(|old| (old.model.version, &plans[..])));
    }

    /// Whether a new batch would take updates by this plan.
    pub fn accepts_update(&self, plan: Digest) -> bool {
        self.plans.contains(&plan)
    }

    pub fn latest(&self) -> u32 {
        self.base.map_or(0, |base| base.model.version)
    }

    /// How many rounds are still to be committed.
    pub fn rounds_left(&self) -> u32 {
        let left = |(rounds, base): (u32, RoundBase)| rounds.saturating_sub(base.round);
        self.task.rounds.zip(self.base).map_or(u32::MAX, left)
    }

    pub fn sizes(&self, kind: Kind) -> BatchSizes {
        if kind == Kind::Training { self.task.round_batch() } else { self.task.evaluation_batch() }
    }

    /// The reply that asks for the work, and the plan's digest.
    pub fn plan(&self, work: Work) -> (Reply, Digest) {
        let helper = Some(self.key);
        let plan = match work {
            Work::Train => self.model().plan(&self.task, self.guarantee),
            Work::Evaluate(model, scoring) => self.evaluation().plan(model, scoring),
            Work::Report { window } => {
                let plan = StatisticsPlan { helper, ..self.statistics().plan(window) };
                let digest = plan.digest();
                return (Reply::Survey(Box::new(plan)), digest);
            }
        };
        let plan = Plan { helper, ..plan };
        let digest = plan.digest();
        (Reply::Plan(Box::new(plan)), digest)
    }

    pub fn draft(&self, batch: BatchId, origin: &str, work: Work, now: SystemTime) -> Draft {
        let (task, kind, seed) = (&*self.task, work.kind(), batch.into());
        let BatchSizes { least, most, .. } = self.sizes(kind);
        let (workload, encoding, layout) = match work {
            Work::Train => {
                let base = self.model();
                let encoding =
                    task.encoding(&self.shape, base.scale, seed, most, ENCODING_REVISION);
                let encoding = encoding.expect("the task's noise was checked");
                (Workload::Train(base), Some(encoding), encoding.layout())
            }
            Work::Evaluate(model, scoring) => {
                let spec = self.evaluation().spec(model, scoring, seed, most);
                (Workload::Evaluate(spec), spec.encoding(), spec.layout())
            }
            Work::Report { window } => {
                let spec = self.statistics().spec(window, seed, most);
                (Workload::Report(spec), spec.encoding(), spec.layout())
            }
        };
        let (plan, digest) = self.plan(work);
        let plans = if kind == Kind::Training { self.plans.clone() } else { vec![digest] };
        let accepts = Accepts { kind, encoding, newest: workload.version(), plans };
        let (bound, sigma) = accepts.bound_and_sigma();
        let terms = Terms {
            protocol: PROTOCOL,
            batch,
            origin: origin.into(),
            task: task.name.clone(),
            helper: self.key,
            layout,
            bound,
            sigma,
            min_reports: least,
            max_reports: most.min(accepts.most_reports()),
            expiry: (since_1970(now) + self.helper.expiry).as_secs() + 1,
            binding: accepts.binding(),
        };
        let Self { guarantee, settings, .. } = *self;
        Draft { terms, accepts, plan, workload, guarantee, helper: self.helper.clone(), settings }
    }

    /// Whether a batch is as a new one for its work would be, with most of its life before it.
    pub fn is_current(&self, spec: &BatchSpec, now: SystemTime) -> bool {
        let is_latest = match (spec.workload, self.base) {
            (Workload::Train(own), Some(base)) => {
                own.model == base.model && own.scale == base.scale
            }
            _ => true,
        };
        is_latest && self.has_settings(spec) && spec.time_left(now) > spec.helper.expiry / 2
    }

    pub fn has_settings(&self, spec: &BatchSpec) -> bool {
        spec.settings == self.settings
    }

    pub fn has_key(&self, spec: &BatchSpec) -> bool {
        spec.signed.terms.helper == self.key
    }

    /// Why clients may no longer be asked to fill a batch that was opened under other settings.
    /// After any other change it fills by its own plan, as a round of cohorts ends by its own.
    pub fn incompatibility(&self, spec: &BatchSpec) -> Option<&'static str> {
        let (terms, kind) = (&spec.signed.terms, spec.accepts.kind);
        let protects = match (spec.guarantee, self.guarantee) {
            (Some(old), Some(new)) => {
                old.cost <= new.cost * ROUNDING_ERROR
                    && DpGuarantee { cost: new.cost, ..old } == new
            }
            (old, new) => old == new,
        };
        let reads_alike = match (spec.workload, self.base) {
            (Workload::Train(own), Some(base)) => own.model.data == base.model.data,
            _ => true,
        };
        let rules = [
            (
                self.has_key(spec) || spec.helper.url == self.helper.url,
                "the task has another helper",
            ),
            (protects, "the task's `[privacy]` was changed"),
            (reads_alike, "the task's `[data]` was changed"),
            (kind != Kind::Evaluation || self.evaluation.is_some(), "`[evaluate]` was removed"),
            (terms.min_reports <= self.sizes(kind).full, "the task's batches were made smaller"),
        ];
        rules.into_iter().find(|(holds, _)| !holds).map(|(_, cause)| cause)
    }

    fn model(&self) -> RoundBase {
        self.base.expect("only a task with a model trains")
    }

    fn evaluation(&self) -> &EvaluationJob {
        self.evaluation.as_ref().expect("only a task with [evaluate] evaluates")
    }

    fn statistics(&self) -> &StatisticsJob {
        self.statistics.as_ref().expect("only a task with [statistics] has windows")
    }
}
