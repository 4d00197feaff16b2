//! Reads a cohort's sum, and adds those of a window's cohorts. A client can put anything into a
//! sum, so nothing here may overflow.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use covey_shared::iblt::Entry;
use covey_shared::statistics::{
    GROUP_BYTES, LIMB_BITS, MAX_STRINGS, PADDING, Part, StatisticsQuery,
};
use covey_shared::task::Statistics;
use covey_shared::vector::Vector;
use serde::{Deserialize, Serialize};

use super::StatisticsSpec;

/// All that the aggregator learns of a window's records.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Totals {
    pub cohorts: u32,
    pub clients: u64,
    /// As the query lists them.
    pub(super) numbers: Vec<i128>,
    /// Of the noise in a count.
    pub(super) variance: f64,
    /// By the place of their field's and key's count among the numbers.
    pub(super) strings: BTreeMap<u32, BTreeMap<String, Seen>>,
    /// The cohorts that had too many strings for any to be read.
    pub unread: u32,
    /// Whether rare strings have been forgotten, to make room.
    pub(super) pruned: bool,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Seen {
    pub count: u64,
    pub clients: u64,
}

impl Seen {
    pub fn add(&mut self, other: Self) {
        self.count = self.count.saturating_add(other.count);
        self.clients += other.clients;
    }
}

impl Totals {
    /// Central noise is added here, so each sum must be read only once.
    pub fn read(
        statistics: &Statistics,
        spec: &StatisticsSpec,
        sum: &Vector,
        clients: u32,
    ) -> Self {
        let query = StatisticsQuery::of(statistics);
        let mut totals = Self { cohorts: 1, clients: clients.into(), ..Self::default() };
        if let Some(encoding) = spec.encoding() {
            let scaled = encoding.decode(sum, clients, clients, &[]).map(|read| read.sum);
            let unscale = |(part, value): (Part, f64)| (value / part.scale).round() as i128;
            totals.numbers = query.totals().zip(scaled.unwrap_or_default()).map(unscale).collect();
            totals.variance = spec.count_variance(&query, clients).unwrap_or_default();
            return totals;
        }
        let mut lanes = sum.values();
        let mut next = || i128::from(lanes.next().unwrap_or(0));
        let join = |part: Part| next() + if part.wide { next() << LIMB_BITS } else { 0 };
        totals.numbers = query.totals().map(join).collect();
        match spec.strings.table(spec.cohort).map(|table| table.peel(lanes.collect())) {
            Some(Ok(entries)) => entries.iter().for_each(|entry| _ = totals.note(entry)),
            Some(Err(_)) => totals.unread = 1,
            None => {}
        }
        totals
    }

    /// `None` for what no honest client sends.
    fn note(&mut self, Entry { key, clients, values }: &Entry) -> Option<()> {
        let (group, text) = key.split_first_chunk::<GROUP_BYTES>()?;
        let text = str::from_utf8(text.split(|&byte| byte == PADDING).next()?).ok()?;
        let seen = Seen { count: (*values.first()?).try_into().ok()?, clients: (*clients).into() };
        self.strings.entry(u32::from_le_bytes(*group)).or_default().insert(text.into(), seen);
        Some(())
    }

    pub fn merge(mut self, other: &Self) -> Self {
        self.cohorts += other.cohorts;
        self.clients += other.clients;
        self.variance += other.variance;
        self.unread += other.unread;
        for (own, more) in self.numbers.iter_mut().zip(&other.numbers) {
            *own = own.saturating_add(*more);
        }
        for (group, strings) in &other.strings {
            let own = self.strings.entry(*group).or_default();
            strings.iter().for_each(|(text, seen)| own.entry(text.clone()).or_default().add(*seen));
        }
        self.prune();
        self
    }

    fn prune(&mut self) {
        let all = self.strings.values().flat_map(BTreeMap::values);
        let mut counts = Vec::from_iter(all.map(|seen| Reverse(seen.count)));
        if counts.len() > MAX_STRINGS as usize {
            let (_, &mut Reverse(rare), _) = counts.select_nth_unstable(MAX_STRINGS as usize);
            self.strings.values_mut().for_each(|all| all.retain(|_, seen| seen.count > rare));
            self.strings.retain(|_, all| !all.is_empty());
            self.pruned = true;
        }
    }
}
