//! Reads the rows out of a cohort's sum, and makes the capacity for them follow what cohorts touch.

use std::collections::BTreeMap;
use std::ops::Range;

use super::scale::Seen;
use super::sketch::trained_places;
use super::sparse::MAX_LANES;
use super::{Aggregate, Capacity, Encoding, RowSums, Sparse};
use crate::iblt::{Entry, Iblt, Stalled};
use crate::secagg::MAX_CLIENTS;
use crate::table::MAX_TABLES;
use crate::vector::{Vector, Width};

/// The capacity for keys over the number expected.
const HEADROOM: f64 = 1.2;
/// Capacity is given up slowly, and so learns how much cohorts vary, but not past this many times
/// the need.
const DECAY: f64 = 0.9;
const MOST_SPARE: f64 = 3.0;
/// After a stall. The estimate has a ceiling because one client can make it anything.
const GROWTH: (f64, f64) = (2.0, 16.0);
/// A client's share of a row is not diluted as a dense value's is, and so needs less of the range's
/// headroom: with this, 16 times the largest share seen.
const ROW_PEAK: f64 = 1.0 / 16.0;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", if *grows { Self::GROWING } else { Self::STUCK })]
pub struct Stall {
    pub next: Capacity,
    pub grows: bool,
}

impl Stall {
    pub const GROWING: &str = "peeling stalled, so nothing of the cohort was applied: it touched more rows than its uploads had room for, and the next has more room";
    const STUCK: &str = "peeling stalled, so nothing of the cohort was applied: it touched more rows than any upload has room for; use smaller cohorts";
}

impl Capacity {
    /// For tables with these dimensions, of which a client is guessed to add this many keys.
    pub fn guess(tables: impl Iterator<Item = (usize, u32)>, clients: u32) -> Self {
        let mut guess = Self { clients, dims: [0; MAX_TABLES], keys: [0; MAX_TABLES] };
        for (table, (dim, each)) in tables.enumerate() {
            guess.dims[table] = dim as u32;
            guess.set(table, HEADROOM * f64::from(each) * f64::from(clients));
        }
        guess
    }

    /// Within what an upload to any cohort may hold, or to a batch of this size.
    fn set(&mut self, table: usize, keys: f64) {
        let (values, width, clients) =
            (self.dims[table] as usize, Width::Bits32, self.clients.max(MAX_CLIENTS));
        let mut iblt = Iblt {
            seed: [0; 16],
            capacity: keys.ceil() as u32,
            key_bytes: 8,
            values,
            width,
            clients,
        };
        while iblt.lanes() > MAX_LANES {
            iblt.capacity -= iblt.capacity.div_ceil(64);
        }
        self.keys[table] = iblt.capacity;
    }

    /// More clients may bring only new keys, and fewer may bring all the same ones.
    pub(super) fn at(self, clients: u32) -> Self {
        let growth = (f64::from(clients) / f64::from(self.clients)).max(1.0);
        let mut grown = Self { clients, ..self };
        (0..MAX_TABLES).for_each(|table| grown.set(table, f64::from(self.keys[table]) * growth));
        grown
    }

    /// The larger of the two capacities.
    pub fn cover(self, other: Self) -> Self {
        let clients = self.clients.max(other.clients);
        let (own, other) = (self.at(clients), other.at(clients));
        Self { keys: std::array::from_fn(|table| own.keys[table].max(other.keys[table])), ..own }
    }
}

impl Encoding {
    /// Each table's part of a sum.
    pub fn peel(self, vector: &Vector) -> Vec<Result<Vec<Entry>, Stalled>> {
        let mut lanes = vector.values().skip(self.parameters());
        let peel = |iblt: Iblt| iblt.peel(lanes.by_ref().take(iblt.lanes() as usize).collect());
        self.iblts().into_iter().map(peel).collect()
    }

    /// [`Self::decode`] for an encoding that has this `sparse` part.
    pub fn decode_sparse(
        self,
        Sparse { capacity, .. }: Sparse,
        vector: &Vector,
        survivors: u32,
        statistics: &[Range<usize>],
    ) -> Result<Aggregate, Stall> {
        let (clients, peeled, mut next) = (capacity.clients, self.peel(vector), capacity);
        let mut grows = false;
        for (table, peeled) in peeled.iter().enumerate() {
            let need = |keys: u32| f64::from(keys) * f64::from(clients) / f64::from(survivors);
            let held = f64::from(capacity.keys[table].max(1));
            let keys = match peeled {
                Ok(entries) => {
                    let need = need(entries.len() as u32);
                    (HEADROOM * need).max((DECAY * held).min(MOST_SPARE * need))
                }
                Err(stalled) => {
                    (HEADROOM * need(stalled.keys)).clamp(GROWTH.0 * held, GROWTH.1 * held)
                }
            };
            next.set(table, keys);
            grows |= peeled.is_err() && f64::from(next.keys[table]) > held * 1.05;
        }
        let peeled: Vec<Vec<Entry>> =
            peeled.into_iter().collect::<Result<_, _>>().map_err(|_| Stall { next, grows })?;

        let dense = Self { sparse: None, ..self };
        let head = Vector::new(dense.layout(), vector.values(), &Vec::from_iter(vector.totals()));
        let aggregate = dense.decode(&head, clients, survivors, statistics);
        let mut aggregate = aggregate.expect("only a sketch overflows");

        let (step, sum) = (self.step(clients), &aggregate.sum);
        let mut squares: f64 =
            trained_places(sum.len(), statistics).map(|at| sum[at].powi(2)).sum();
        let mut peak = sum.iter().fold(step, |peak, value| value.abs().max(peak));
        // As many dense values would have the same rounding error in all.
        let mut length = sum.len() as f64;
        for (entries, dim) in peeled.into_iter().zip(capacity.dims) {
            let mut rows = BTreeMap::new();
            for Entry { key, clients: holders, values } in entries {
                let values = Vec::from_iter(values.into_iter().map(|lane| lane as f64 * step));
                let share = f64::from(holders) / f64::from(survivors);
                for value in &values {
                    squares += value * value;
                    peak = peak.max(value.abs() * (ROW_PEAK / share).max(1.0));
                }
                length += share * f64::from(dim);
                rows.insert(u64::from_le_bytes(key.as_chunks().0[0]), values);
            }
            aggregate.tables.push(RowSums { dim: dim as usize, taken: 0, rows });
        }
        let (precision, scale) = Self { length: (length as u32).max(1), ..dense }.judge(&Seen {
            clients,
            survivors,
            norm: squares.sqrt(),
            peak,
            weight: aggregate.weight,
            examples: aggregate.examples,
            saturated: aggregate.saturated_clients > 0,
        });
        let (next, upload_bytes) = (scale.with_capacity(Some(next)), self.layout().upload_bytes());
        Ok(Aggregate { precision, next, upload_bytes, ..aggregate })
    }
}

impl Aggregate {
    /// Takes out what its JSON leaves out, as little-endian words of 64 bits: the dense sum, and
    /// then each table's rows, each after its key.
    pub fn take_values(&mut self) -> Vec<u8> {
        let dense = std::mem::take(&mut self.sum).into_iter();
        let mut bytes: Vec<u8> = dense.flat_map(f64::to_le_bytes).collect();
        for table in &mut self.tables {
            table.taken = table.rows.len();
            for (key, values) in std::mem::take(&mut table.rows) {
                bytes.extend(key.to_le_bytes());
                bytes.extend(values.into_iter().flat_map(f64::to_le_bytes));
            }
        }
        bytes
    }

    /// The reverse.
    pub fn with_values(mut self, bytes: &[u8]) -> Self {
        let floats =
            |words: &[[u8; 8]]| words.iter().map(|&word| f64::from_le_bytes(word)).collect();
        let mut words = bytes.as_chunks().0;
        for RowSums { dim, taken, rows } in self.tables.iter_mut().rev() {
            let own;
            (words, own) = words.split_at(words.len().saturating_sub(*taken * (1 + *dim)));
            let row = |row: &[[u8; 8]]| (u64::from_le_bytes(row[0]), floats(&row[1..]));
            *rows = own.chunks_exact(1 + *dim).map(row).collect();
        }
        Self { sum: floats(words), ..self }
    }
}
