//! Removes the masks from an ended cohort's sum, and reads any sum as its workload says.

use std::time::Duration;

use covey_shared::Digest;
use covey_shared::encoding::{Aggregate, Encoding};
use covey_shared::evaluation::Totals;
use covey_shared::secagg::{Abort, Kernels, Mask, Recovery};
use covey_shared::task::Task;
use covey_shared::vector::Vector;
use covey_shared::weights::Shape;

use crate::evaluation::EvaluationSpec;
use crate::record::{CohortStats, seconds};
use crate::spec::{Member, Workload};
use crate::statistics::{self, StatisticsSpec};

/// A cohort whose protocol is over.
pub struct Ended {
    pub(crate) workload: Workload,
    pub(crate) encoding: Option<Encoding>,
    pub(crate) stats: CohortStats,
    pub(crate) uploaders: Vec<Member>,
    pub(crate) dropouts: Vec<Member>,
    /// The receipts of those whose shares were found false before unmasking.
    pub(crate) false_dealers: Vec<Digest>,
    pub(crate) recovery: Result<Recovery, String>,
}

/// A cohort's sum before it is read, and what it took to unmask.
pub struct Unmasked<'a> {
    pub sum: &'a Vector,
    pub encoding: Option<Encoding>,
    pub keystream_bytes: usize,
}

/// What the sum of each [`Workload`] says.
#[allow(clippy::large_enum_variant, reason = "a cohort has one")]
pub enum Sum {
    Train(Aggregate),
    Evaluate(EvaluationSpec, Totals),
    Report(StatisticsSpec, statistics::Totals),
}

/// What went into a cohort's or a batch's sum.
#[derive(Clone, Copy)]
pub(crate) struct Inputs {
    pub encoding: Option<Encoding>,
    /// How many the encoding has the capacity for, and how many there were.
    pub capacity: u32,
    pub count: u32,
}

impl Sum {
    /// The aggregator's noise is added here. The error is why the sum cannot be read.
    pub(crate) fn read(
        workload: Workload,
        task: &Task,
        shape: &Shape,
        sum: &Vector,
        inputs: Inputs,
        stats: &mut CohortStats,
    ) -> Result<Self, String> {
        match workload {
            Workload::Train(_) => read_update(inputs, sum, shape, stats).map(Self::Train),
            Workload::Evaluate(spec) => Ok(Self::Evaluate(spec, spec.read(sum, inputs.count))),
            Workload::Report(spec) => {
                let settings = task.statistics.as_ref().ok_or("the task has a model")?;
                Ok(Self::Report(spec, statistics::Totals::read(settings, &spec, sum, inputs.count)))
            }
        }
    }
}

/// How a cohort ended at its node.
pub struct Ending {
    pub stats: CohortStats,
    pub uploaders: Vec<Member>,
    /// Those that did not upload, and get their participation back.
    pub dropouts: Vec<Member>,
    /// The error is the cause, with any members that dealt false shares.
    pub sum: Result<Sum, (String, Vec<Member>)>,
}

impl Ended {
    /// This is heavy work. `watch` sees the sum, and says how long it took to get.
    pub fn unmask(
        self,
        task: &Task,
        shape: &Shape,
        watch: impl FnOnce(Unmasked<'_>) -> Duration,
    ) -> Ending {
        let Self { workload, encoding, mut stats, uploaders, mut dropouts, .. } = self;
        let mut false_dealers = self.false_dealers;
        let sum = self.recovery.and_then(|recovery| {
            let mut keystream_bytes = 0;
            let apply = |vector: &mut Vector, masks: &[Mask]| {
                keystream_bytes = masks.len() * vector.layout().bytes();
                Kernels::best().apply_masks(vector, masks);
            };
            // All of it runs on rayon's threads, whose CPU time `covey bench` reports.
            let sum = &rayon::scope(|_| recovery.unmask(apply)).map_err(|abort| {
                if let Abort::FalseShares { dealers } = &abort {
                    false_dealers.clone_from(dealers);
                }
                abort.to_string()
            })?;
            stats.seconds.recover = seconds(watch(Unmasked { sum, encoding, keystream_bytes }));
            let inputs = Inputs { encoding, capacity: stats.seated, count: stats.uploaded };
            Sum::read(workload, task, shape, sum, inputs, &mut stats)
        });
        let is_false = |member: &Member| false_dealers.contains(&member.receipt);
        let barred = uploaders.iter().chain(&dropouts).copied().filter(is_false).collect();
        dropouts.retain(|member| !is_false(member));
        Ending { stats, uploaders, dropouts, sum: sum.map_err(|cause| (cause, barred)) }
    }
}

/// If the sum cannot be read, `stats` says what the next one should do differently.
fn read_update(
    Inputs { encoding, capacity, count }: Inputs,
    sum: &Vector,
    shape: &Shape,
    stats: &mut CohortStats,
) -> Result<Aggregate, String> {
    let (encoding, statistics) = (encoding.ok_or("an update has no encoding")?, shape.statistics());
    if let Some(sparse) = encoding.sparse() {
        return encoding.decode_sparse(sparse, sum, count, &statistics).map_err(|stall| {
            (stats.stalled, stats.next_room) = (true, Some(stall.next));
            stats.rescales = stall.grows;
            stall.to_string()
        });
    }
    let aggregate = encoding.decode(sum, capacity, count, &statistics);
    (stats.overflowed, stats.rescales) = (aggregate.is_err(), aggregate.is_err());
    aggregate.map_err(|overflow| overflow.to_string())
}
