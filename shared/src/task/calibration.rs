//! From a task's `[privacy]` to the noise of each of its cohorts or batches, or to why there can be none.

use std::ops::RangeInclusive;

use super::error::require;
use super::{Task, TaskError};
use crate::CohortId;
use crate::encoding::{Encoding, MAX_PARAMETERS, Scale, Sketch, span};
use crate::evaluation::{MAX_CLASSES, Scoring};
use crate::privacy::{DpGuarantee, MAX_VARIANCE, Mechanism, Noise, Privacy, affordable_cost};
use crate::secagg::Fraction;
use crate::statistics::StatisticsQuery;
use crate::vector::Width;
use crate::weights::Shape;

/// Steps in the clipping norm, over the root of the lanes. Rounding adds 6% to the cost at the
/// least, and 0.05% at the most.
const LEAST_STEPS: f64 = 32.0;
const MOST_STEPS: f64 = 4096.0;
/// The ring holds this many deviations of a lane, which one lane in 10¹³ exceeds.
const DEVIATIONS: f64 = 8.0;
/// The helper and the aggregator each add the whole noise, since each knows its own.
const SERVERS: f64 = 2.0;
/// Models still learn with a round's noise this many times as long as its updates can sum to, since
/// the noise averages out over rounds. docs/learning-results.md has the measurements.
const BEARABLE: f64 = 5.0;
const NUMBERS: RangeInclusive<f64> = 1e-9..=1e9;

pub(super) fn validate_privacy(task: &Task) -> Result<(), TaskError> {
    let Some(privacy) = task.privacy else { return Ok(()) };
    let problem =
        "cannot go with `[privacy]`: it sums the clients' numbers of steps, without noise";
    task.require_exact(task.train.normalize_steps, "train.normalize_steps", problem)?;
    let Privacy { noise_multiplier, epsilon, .. } = privacy;
    let problem = "needs one of `noise_multiplier` and `epsilon`, and not both";
    require(noise_multiplier.is_some() != epsilon.is_some(), "privacy", problem)?;
    for (key, number) in [
        ("privacy.clip_norm", Some(privacy.clip_norm)),
        ("privacy.noise_multiplier", noise_multiplier),
        ("privacy.epsilon", epsilon),
    ] {
        let holds = number.is_none_or(|number| NUMBERS.contains(&number));
        require(holds, key, "must be a positive number, between 1e-9 and 1e9")?;
    }
    for (key, share) in
        [("privacy.delta", Some(privacy.delta)), ("privacy.clip_quantile", privacy.clip_quantile)]
    {
        let holds = share.is_none_or(|share| share > 0.0 && share < 1.0);
        require(holds, key, "must be above 0 and below 1")?;
    }
    let holds = privacy.clip_rate > 0.0 && privacy.clip_rate <= 1.0;
    require(holds, "privacy.clip_rate", "must be above 0 and at most 1")?;
    require(privacy.max_participations > 0, "privacy.max_participations", "must be at least 1")
}

/// The noise that suits a task and its model. A participation costs the same in every cohort that
/// the task can seal, however short.
#[derive(Clone, Copy, Debug)]
pub struct Calibration {
    privacy: Privacy,
    multiplier: f64,
    width: Width,
    length: u32,
    lanes: u32,
    dropout: Fraction,
    collusion: Fraction,
    /// Of the cohorts that the task can seal: the most clients, the fewest that are honest and stay,
    /// and the most noise in a sum over the least that is needed, as a variance. A batch counts
    /// as a cohort with as many clients as it has room for.
    largest: u32,
    fewest_honest: u32,
    excess: f64,
}

impl Calibration {
    /// `None` for a task without `[privacy]`. The task must be valid.
    pub fn of(task: &Task, shape: &Shape) -> Result<Option<Self>, TaskError> {
        let this = Self::unchecked(task, shape)?;
        this.map_or(Ok(()), |this| this.check_fit().and(this.check_evaluation(task))).map(|()| this)
    }

    /// For evaluations of so many `values`, with as much noise as makes a participation cost what
    /// the task's `guarantee` says. `None` for a task without `[privacy]`.
    pub fn of_evaluation(task: &Task, guarantee: DpGuarantee, values: usize) -> Option<Self> {
        let privacy = Privacy { clip_norm: 1.0, clip_quantile: None, ..task.privacy? };
        let sizes = task.evaluation_sizes();
        let largest = if task.helper.is_some() { task.evaluation_batch().most } else { sizes.most };
        let values = values as u32;
        let this = Self::new(task, privacy, Width::Bits32, [values; 2], sizes.least..=largest);
        Some(Self { multiplier: this.least_multiplier(guarantee.cost), ..this })
    }

    /// For sums of these `sizes`, which send so many `lanes` of `length` values.
    fn new(
        task: &Task,
        privacy: Privacy,
        width: Width,
        [length, lanes]: [u32; 2],
        sizes: RangeInclusive<u32>,
    ) -> Self {
        let fraction = |share| Fraction::new(share).expect("the task is valid");
        let mut this = Self {
            privacy,
            multiplier: privacy.noise_multiplier.unwrap_or(*NUMBERS.end()),
            width,
            length,
            lanes,
            dropout: fraction(task.secure.max_dropout),
            collusion: fraction(task.secure.max_collusion),
            largest: *sizes.end(),
            fewest_honest: u32::MAX,
            excess: 1.0,
        };
        // A batch has the same noise at every size.
        let fewest = if task.helper.is_some() { this.largest } else { *sizes.start() };
        for clients in fewest..=this.largest {
            this.fewest_honest = this.fewest_honest.min(this.honest(clients));
            this.excess = this.excess.max(this.excess_in(clients));
        }
        this
    }

    /// Its noise may not fit the task's cohorts.
    pub(super) fn unchecked(task: &Task, shape: &Shape) -> Result<Option<Self>, TaskError> {
        let Some(privacy) = task.privacy else { return Ok(None) };
        task.require_exact(
            !shape.statistics().is_empty(),
            "privacy",
            "cannot cover running statistics such as BatchNorm's, because noise can make a variance negative; \
             use GroupNorm or LayerNorm, or list them in `train.freeze` or `train.local`",
        )?;
        let length =
            task.statistics.as_ref().map_or(shape.len(), |own| StatisticsQuery::of(own).numbers());
        let lanes = (length as f64 * task.compression.keep).ceil() as u32;
        let width = task.compression.bits.map_or(Width::Bits32, Width::Narrow);
        let sizes = task.round.min_clients..=task.largest_sum().1;
        let mut this = Self::new(task, privacy, width, [length as u32, lanes], sizes);
        if let Some(epsilon) = privacy.epsilon {
            let cost = affordable_cost(epsilon, privacy.delta);
            let problem = "is out of reach with this `privacy.delta`, whatever the noise";
            require(cost > 0.0, "privacy.epsilon", problem)?;
            this.multiplier = this.least_multiplier(cost / f64::from(privacy.max_participations));
        }
        Ok(Some(this))
    }

    fn least_multiplier(self, cost: f64) -> f64 {
        let (mut low, mut high) = NUMBERS.into_inner();
        while high > low * (1.0 + 1e-6) {
            let multiplier = (low * high).sqrt();
            let is_enough = Self { multiplier, ..self }.guarantee().cost <= cost;
            *(if is_enough { &mut high } else { &mut low }) = multiplier;
        }
        high
    }

    /// A later version may have other classes, so the noise must fit the fewest values and the most.
    fn check_evaluation(self, task: &Task) -> Result<(), TaskError> {
        let fits = |classes| {
            let values = Scoring::new(classes, 0)?.noised_values();
            Self::of_evaluation(task, self.guarantee(), values)?.check_fit().ok()
        };
        require(
            task.evaluate.is_none() || fits(0).and(fits(MAX_CLASSES)).is_some(),
            "evaluate",
            "cannot have this much noise in its sums; raise `evaluate.min_clients`, or ask \
             `[privacy]` for less noise",
        )
    }

    fn check_fit(self) -> Result<(), TaskError> {
        let fits = |this: Self| this.fitting_steps() >= LEAST_STEPS * this.root();
        if fits(self) {
            return Ok(());
        }
        if fits(Self { fewest_honest: self.honest(self.largest), ..self }) {
            let problem = format!(
                "is too few: each client of so small a cohort would have to add more noise than can \
                 be drawn, for a multiplier of {:.3} on {} values",
                self.multiplier, self.lanes
            );
            return Err(TaskError::value("round.min_clients", problem));
        }
        let sum = if self.privacy.mechanism == Mechanism::Helper { "batch" } else { "cohort" };
        let problem = format!(
            "noise of multiplier {:.3} on {} values, in a {sum} of {}, cannot fit a ring of {} bits",
            self.multiplier,
            self.lanes,
            self.largest,
            self.width.bits()
        );
        Err(if fits(Self { width: Width::Bits32, ..self }) {
            let bits = Width::NARROW
                .into_iter()
                .find(|&bits| fits(Self { width: Width::Narrow(bits), ..self }));
            let cure = bits.map_or("leave it out".into(), |bits| format!("use {bits} or more"));
            TaskError::value("compression.bits", format!("is too few: {problem}; {cure}"))
        } else if self.privacy.epsilon.is_some() {
            let cure = "raise it, or lower `privacy.max_participations`";
            TaskError::value("privacy.epsilon", format!("is out of reach: {problem}; {cure}"))
        } else {
            TaskError::value("privacy.noise_multiplier", format!("is too high: {problem}"))
        })
    }

    /// The fewest clients of a cohort that are in its sum.
    pub(super) fn survivors(self, clients: u32) -> u32 {
        clients - self.dropout.floor_of(clients)
    }

    /// The fewest of those whose noise stays secret.
    fn honest(self, clients: u32) -> u32 {
        self.survivors(clients).saturating_sub(self.collusion.ceil_of(clients)).max(1)
    }

    fn excess_in(self, clients: u32) -> f64 {
        match self.privacy.mechanism {
            Mechanism::Distributed => f64::from(clients) / f64::from(self.honest(clients)),
            Mechanism::Central => 1.0,
            Mechanism::Helper => SERVERS,
        }
    }

    fn root(self) -> f64 {
        f64::from(self.lanes).sqrt()
    }

    /// The most steps for which the ring holds the sum and the sampler can draw the noise. The
    /// rotation makes a lane of the sum no wider than a normal one, even if all updates are alike.
    fn fitting_steps(self) -> f64 {
        let signal = f64::from(self.largest).powi(2) / span(self.lanes as usize) as f64;
        let deviation = (signal + self.multiplier.powi(2) * self.excess).sqrt();
        let rounding = f64::from(self.largest).sqrt() / 2.0;
        let ring = (self.width.bound(1) as f64 / DEVIATIONS - rounding) / deviation;
        match self.privacy.mechanism {
            Mechanism::Central | Mechanism::Helper => ring,
            Mechanism::Distributed => {
                // Just under the limit, which the rounding of floats must not cross.
                let variance = 0.999 * MAX_VARIANCE * f64::from(self.fewest_honest);
                ring.min(variance.sqrt() / self.multiplier)
            }
        }
    }

    fn noise(self, honest: u32) -> Noise {
        let Privacy { mechanism, clip_quantile, .. } = self.privacy;
        // Below a multiplier of 1, finer steps keep the noise itself many steps wide.
        let most = MOST_STEPS * self.root() / self.multiplier.min(1.0);
        let most = most.min(i32::MAX.into());
        let steps = self.fitting_steps().clamp(LEAST_STEPS * self.root(), most);
        let sharers = if mechanism == Mechanism::Distributed { honest } else { 1 };
        let variance = (self.multiplier * steps).powi(2) / f64::from(sharers);
        Noise { mechanism, steps, variance, votes: clip_quantile.is_some() }
    }

    /// The deviation of the noise that the guarantee rests on, over the clipping norm.
    pub fn multiplier(self) -> f64 {
        self.multiplier
    }

    pub fn guarantee(self) -> DpGuarantee {
        let Privacy { mechanism, delta, max_participations, .. } = self.privacy;
        let cost = self.noise(1).cost(self.lanes as usize, 1);
        DpGuarantee { mechanism, cost, delta, max_participations }
    }

    /// The expected L2 norm of the noise in a round of so many clients, over the most that their
    /// updates can sum to.
    pub fn noise_to_signal(self, clients: u32) -> f64 {
        let cohorts = f64::from(clients.div_ceil(self.largest));
        let variance = cohorts * self.excess_in(self.largest.min(clients)) * f64::from(self.length);
        self.multiplier * variance.sqrt() / f64::from(clients)
    }

    /// With a helper, about the most trained values that rounds of so many clients can learn.
    pub fn max_parameters(self, clients: u32) -> Option<u64> {
        let values = (BEARABLE * f64::from(clients) / self.multiplier).powi(2) / SERVERS;
        let values = values.clamp(1.0, MAX_PARAMETERS.into()) as u64;
        // More than two digits would claim more than was measured.
        let unit = 10u64.pow(values.ilog10().saturating_sub(1));
        (self.privacy.mechanism == Mechanism::Helper).then_some(values / unit * unit)
    }

    /// `noise_to_signal`, if they were all in one cohort.
    pub(super) fn noise_to_signal_in_one(self, clients: u32) -> f64 {
        Self { largest: clients, ..self }.noise_to_signal(clients)
    }

    pub fn encoding(self, scale: Scale, cohort: CohortId, clients: u32) -> Encoding {
        let adapted = self.privacy.clip_quantile.and(scale.clip_norm());
        let sketch = Sketch { seed: cohort.0, kept: self.lanes, statistics: 0 };
        let norm = adapted.unwrap_or(self.privacy.clip_norm);
        Encoding::new(self.width.bits(), norm, self.length, Some(sketch))
            .and_then(|encoding| encoding.with_noise(self.noise(self.honest(clients))))
            .expect("a calibration fits its ring")
    }
}
