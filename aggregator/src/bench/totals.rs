//! What both ends of `covey bench` add up, so that their sums can be compared.

use std::collections::BTreeMap;

use covey_shared::Digest;

/// Nothing wraps here, so the totals of many cohorts stay exact.
#[derive(Default)]
pub struct Totals {
    values: Vec<i64>,
    pub rows: BTreeMap<u64, Vec<i64>>,
}

fn accumulate(total: &mut [i64], values: impl Iterator<Item = i64>) {
    total.iter_mut().zip(values).for_each(|(total, value)| *total += value);
}

impl Totals {
    pub fn new(length: usize) -> Self {
        Self { values: vec![0; length], rows: BTreeMap::new() }
    }

    pub fn add(&mut self, values: impl Iterator<Item = i64>) {
        accumulate(&mut self.values, values);
    }

    pub fn add_row(&mut self, key: u64, values: &[i64]) {
        let row = self.rows.entry(key).or_insert_with(|| vec![0; values.len()]);
        accumulate(row, values.iter().copied());
    }

    pub fn root_mean_square(&self) -> f64 {
        let squares: f64 = self.values.iter().map(|&value| (value as f64).powi(2)).sum();
        (squares / self.values.len().max(1) as f64).sqrt()
    }

    pub fn fingerprint(&self) -> String {
        let rows = self.rows.iter().flat_map(|(&key, row)| [&[key as i64], &row[..]].concat());
        let values = self.values.iter().copied().chain(rows);
        Digest::of(&Vec::from_iter(values.flat_map(i64::to_le_bytes))).to_string()
    }
}
