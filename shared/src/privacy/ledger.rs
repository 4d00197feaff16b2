//! The most that any one client of a task can have spent, however its settings have changed.

use serde::{Deserialize, Serialize};

use super::{DpGuarantee, epsilon};

/// The cohorts that a task has sealed under one guarantee.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    /// `None`: the task had no `[privacy]`.
    pub guarantee: Option<DpGuarantee>,
    pub cohorts: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Spent {
    /// `None`: there is no bound, because of the `unnoised_cohorts`.
    pub epsilon: Option<f64>,
    /// What it can reach under the present settings.
    pub max_epsilon: Option<f64>,
    pub delta: f64,
    pub participations: u64,
    pub max_participations: Option<u32>,
    pub unnoised_cohorts: u64,
}

impl Spent {
    /// `None` for a task that has never had `[privacy]`.
    pub fn of(entries: &[Entry], present: Option<DpGuarantee>) -> Option<Self> {
        let mut noised: Vec<(DpGuarantee, u64)> =
            entries.iter().filter_map(|entry| Some((entry.guarantee?, entry.cohorts))).collect();
        let delta = present.or(noised.first().map(|&(guarantee, _)| guarantee))?.delta;
        let unnoised = entries.iter().filter(|entry| entry.guarantee.is_none());
        let unnoised_cohorts = unnoised.map(|entry| entry.cohorts).sum();
        let bound = |cost| (unnoised_cohorts == 0).then(|| epsilon(cost, delta));

        let (participations, cost) = costliest(&mut noised);
        let max_epsilon = present.and_then(|present| {
            noised.push((present, u64::MAX));
            bound(costliest(&mut noised).1)
        });
        Some(Self {
            epsilon: bound(cost),
            max_epsilon,
            delta,
            participations,
            max_participations: present.map(|present| present.max_participations),
            unnoised_cohorts,
        })
    }
}

/// A client's count runs on through changes of the settings, so it has at most `n` participations
/// under all the guarantees together that allow `n` or fewer. Gives the costliest that it can have
/// had.
fn costliest(entries: &mut [(DpGuarantee, u64)]) -> (u64, f64) {
    entries.sort_by_key(|(guarantee, _)| guarantee.max_participations);
    let mut taken: Vec<(f64, u64)> = Vec::new();
    for &(DpGuarantee { cost, max_participations, .. }, cohorts) in &*entries {
        taken.push((cost, cohorts));
        taken.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut left = u64::from(max_participations);
        for (_, count) in &mut taken {
            *count = left.min(*count);
            left -= *count;
        }
    }
    taken
        .iter()
        .fold((0, 0.0), |(all, sum), &(cost, count)| (all + count, sum + cost * count as f64))
}
