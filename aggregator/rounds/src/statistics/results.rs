//! A window's results, as the admin API and clients get them. No key in them has an underscore, so
//! JavaScript has the same names.

use std::collections::BTreeMap;
use std::time::SystemTime;

use covey_shared::statistics::{Measure, StatisticsQuery};
use covey_shared::task::{Field, Operator, Period, Statistics};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::cell::Cell;
use super::summary::{Frequent, Summary};
use super::totals::{Seen, Totals};

/// What the clients of one window have reported so far.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Results {
    pub run: u32,
    /// Counted from 1970. It is 0 in a task without windows.
    pub window: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end: Option<String>,
    /// When its last cohort was added.
    pub updated: String,
    pub cohorts: u32,
    pub clients: u64,
    /// Under `[privacy]`, the standard deviation of the noise in one count.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub noise: Option<f64>,
    /// Why the counts of frequent strings may be too low.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
    pub fields: BTreeMap<String, Summary>,
}

impl Results {
    /// Drops the strings that too few clients had by these settings, which may be newer than it.
    pub fn withhold_rare_strings(&mut self, statistics: &Statistics) {
        for (name, Summary { frequent, by, .. }) in &mut self.fields {
            let least = statistics.fields.get(name).and_then(|field| field.min_clients);
            let by_key = by.iter_mut().flatten().map(|(_, own)| &mut own.frequent);
            for strings in by_key.chain([frequent]).flatten() {
                strings.retain(|string| least.is_some_and(|least| string.clients >= least.into()));
            }
        }
    }
}

impl Totals {
    pub fn results(&self, statistics: &Statistics, run: u32, window: u32, now: &str) -> Results {
        let (query, mut start, mut fields) = (StatisticsQuery::of(statistics), 0, BTreeMap::new());
        for ((name, field), measure) in statistics.fields.iter().zip(&query.measures) {
            let size = measure.elements() * measure.cell_totals();
            let places = Vec::from_iter((0..measure.groups).map(|group| start + group * size));
            start += measure.groups * size;
            let of_key =
                |(key, &place): (&String, _)| (key.clone(), self.summary(field, measure, &[place]));
            let by =
                measure.by.map(|by| query.keys[by].1.iter().zip(&places).map(of_key).collect());
            let (edges, resolution) = Cell::grid(field, measure);
            let whole = self.summary(field, measure, &places);
            fields.insert(name.clone(), Summary { by, edges, resolution, ..whole });
        }
        let time = |window: u32| {
            let start = |Period(period)| SystemTime::UNIX_EPOCH + period * window;
            statistics.window.map(|period| humantime::format_rfc3339(start(period)).to_string())
        };
        Results {
            run,
            window,
            start: time(window),
            end: time(window + 1),
            updated: now.into(),
            cohorts: self.cohorts,
            clients: self.clients,
            noise: (self.variance > 0.0).then(|| self.variance.sqrt()),
            warning: self.warning(),
            fields,
        }
    }

    fn warning(&self) -> Option<String> {
        let Self { unread, cohorts, .. } = self;
        if *unread > 0 {
            return Some(format!(
                "the strings of {unread} of {cohorts} cohorts are left out, because there were \
                 more than `statistics.max_strings`"
            ));
        }
        self.pruned.then(|| "the window has so many strings that the rarest were forgotten".into())
    }

    /// Of the keys together whose totals begin at these `places`.
    fn summary(&self, field: &Field, measure: &Measure, places: &[usize]) -> Summary {
        let size = measure.cell_totals();
        let of_element = |element: usize| {
            let total = |at: usize| {
                let each = places.iter().filter_map(|place| self.numbers.get(place + at));
                each.fold(0, |sum: i128, &total| sum.saturating_add(total))
            };
            let totals = (element * size..(element + 1) * size).map(total).collect();
            let noise = (self.variance * places.len() as f64).sqrt();
            Cell { field, measure, totals, noise }.summary()
        };
        if let Some(length) = field.length {
            let elements = (0..length as usize).map(of_element).collect();
            return Summary { elements: Some(elements), ..Summary::default() };
        }
        let frequent = field.has(Operator::Frequent).then(|| self.frequent(field, places));
        Summary { frequent, ..of_element(0) }
    }

    fn frequent(&self, field: &Field, places: &[usize]) -> Vec<Frequent> {
        let mut all = BTreeMap::<&String, Seen>::new();
        let groups = places.iter().filter_map(|&place| self.strings.get(&(place as u32)));
        for (text, seen) in groups.flatten() {
            let total = all.entry(text).or_default();
            // One client may have it under every key, and must not pass `min_clients` alone.
            let clients = total.clients.max(seen.clients);
            total.add(*seen);
            total.clients = clients;
        }
        let mut all = Vec::from_iter(all);
        all.retain(|(_, seen)| seen.clients >= field.min_clients.unwrap_or(1).into());
        all.sort_by_key(|(_, seen)| std::cmp::Reverse(seen.count));
        let listed = |(text, Seen { count, clients }): (&String, _)| Frequent {
            text: text.clone(),
            count,
            clients,
        };
        all.into_iter().take(field.top as usize).map(listed).collect()
    }
}
