//! Removes the masks from an ended cohort's sum, and reads it.

use std::time::{Duration, Instant};

use covey_rounds::record::seconds;
use covey_rounds::{Content, Ended, Kernels, Member, Summed, statistics};
use covey_shared::encoding::Encoding;
use covey_shared::evaluation::Totals;
use covey_shared::secagg::{Abort, Mask};
use covey_shared::vector::Vector;
use covey_store::{Ending, StoredTask, Sum};

/// A cohort's sum, and what it took to unmask.
pub struct Unmasking<'a> {
    pub sum: &'a Vector,
    pub encoding: Option<Encoding>,
    pub keystream_bytes: usize,
    pub time: Duration,
}

pub type Watcher = Box<dyn Fn(Unmasking<'_>) + Send + Sync>;

pub(super) fn unmask(ended: Ended, stored: &StoredTask, watcher: Option<&Watcher>) -> Ending {
    let Ended { mut stats, uploaders, mut dropouts, mut false_dealers, summed } = ended;
    let sum = summed.and_then(|Summed { sizing, content, recovery }| {
        let (began, mut keystream_bytes) = (Instant::now(), 0);
        let apply = |vector: &mut Vector, masks: &[Mask]| {
            keystream_bytes = masks.len() * vector.layout().bytes();
            Kernels::best().apply_masks(vector, masks);
        };
        // All of it runs on rayon's threads, whose CPU time `covey bench` reports.
        let sum = rayon::scope(|_| recovery.unmask(apply)).map_err(|abort| {
            if let Abort::FalseShares { dealers } = &abort {
                false_dealers.clone_from(dealers);
            }
            abort.to_string()
        })?;
        stats.seconds.recover = seconds(began.elapsed());
        if let Some(watcher) = watcher {
            watcher(Unmasking {
                sum: &sum,
                encoding: content.encoding(),
                keystream_bytes,
                time: began.elapsed(),
            });
        }
        let encoding = match content {
            Content::Update(encoding) => encoding,
            Content::Scores(evaluation) => {
                return Ok(Sum::Scores(
                    evaluation,
                    Totals::read(evaluation.scoring, &sum, stats.uploaded),
                ));
            }
            Content::Report(spec) => {
                let settings = stored.task.statistics.as_ref().ok_or("the task has a model")?;
                let totals = statistics::Totals::read(settings, &spec, &sum, stats.uploaded);
                return Ok(Sum::Report(spec, totals));
            }
        };
        let statistics = stored.shape.statistics();
        if let Some(sparse) = encoding.sparse() {
            let aggregate = encoding.decode_sparse(sparse, &sum, stats.uploaded, &statistics);
            return aggregate.map(|aggregate| Sum::Update(aggregate.into())).map_err(|stall| {
                (stats.stalled, stats.next_room) = (true, Some(stall.next));
                stall.to_string()
            });
        }
        let aggregate = encoding.decode(&sum, sizing.clients(), stats.uploaded, &statistics);
        stats.overflowed = aggregate.is_err();
        aggregate
            .map(|aggregate| Sum::Update(aggregate.into()))
            .map_err(|overflow| overflow.to_string())
    });
    let is_false = |member: &Member| false_dealers.contains(&member.receipt);
    let barred = uploaders.iter().chain(&dropouts).copied().filter(is_false).collect();
    dropouts.retain(|member| !is_false(member));
    Ending { stats, uploaders, dropouts, sum: sum.map_err(|cause| (cause, barred)) }
}
