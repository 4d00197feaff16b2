//! `covey bench --table-rows`: a round on one embedding table, and nothing else.

use anyhow::{Result, ensure};
use covey_shared::encoding::Encoding;
use covey_shared::table::MAX_DIM;
use covey_shared::vector::Vector;
use rand::rand_core::UnwrapErr;
use rand::rngs::{StdRng, SysRng};
use rand::{RngExt, SeedableRng};
use serde::Serialize;

#[derive(Clone, Copy, clap::Args)]
#[group(id = "table")]
pub struct Args {
    /// In place of --length: an embedding table with this many keys
    #[arg(long, value_name = "R", conflicts_with = "length")]
    pub table_rows: Option<u64>,
    /// How many of its rows each client updates, drawn at random
    #[arg(long, value_name = "T", default_value_t = 100, requires = "table_rows",
          value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    pub touched: u32,
    /// How many values a row has
    #[arg(long, value_name = "D", default_value_t = 32, requires = "table_rows",
          value_parser = clap::value_parser!(u32).range(1..=MAX_DIM as i64))]
    pub dim: u32,
}

#[derive(Serialize)]
pub struct TableFigures {
    pub table_rows: u64,
    pub touched: u32,
    pub dim: u32,
    /// The distinct rows in the sum, and their size in float32.
    pub cohort_rows: usize,
    pub cohort_row_bytes: usize,
}

impl Args {
    /// For the task file. A task in use sizes an upload by the keys of the cohort before. This one
    /// has had none, so it gets the number that such a cohort is expected to have.
    pub fn settings(self, cohort: u32) -> Result<String> {
        let Some(rows) = self.table_rows else { return Ok(String::new()) };
        ensure!(u64::from(self.touched) <= rows, "--touched must be at most --table-rows");
        let (rows, cohort) = (rows as f64, f64::from(cohort));
        let keys = -rows * (cohort * (-f64::from(self.touched) / rows).ln_1p()).exp_m1();
        Ok(format!("[tables.rows]\nrows_per_client = {}", (keys / cohort).ceil() as u32))
    }

    /// Random rows with values up to the bound, which are also given to `note`.
    pub fn input(self, encoding: Encoding, mut note: impl FnMut(u64, &[i64])) -> Option<Vector> {
        let (rows, iblt) = self.table_rows.zip(encoding.iblts().pop())?;
        let rng = &mut StdRng::from_rng(&mut UnwrapErr(SysRng));
        let (mut lanes, bound) = (vec![0; iblt.lanes() as usize], iblt.width.bound(iblt.clients));
        for key in rand::seq::index::sample(rng, rows as usize, self.touched as usize) {
            let values = Vec::from_iter((0..self.dim).map(|_| rng.random_range(-bound..=bound)));
            iblt.insert(&mut lanes, &(key as u64).to_le_bytes(), &values);
            note(key as u64, &values);
        }
        Some(Vector::new(encoding.layout(), lanes, &[i32::MAX.into()]))
    }

    pub fn report(self, cohort_rows: usize) -> Option<TableFigures> {
        let Self { table_rows, touched, dim } = self;
        let cohort_row_bytes = cohort_rows * dim as usize * size_of::<f32>();
        Some(TableFigures { table_rows: table_rows?, touched, dim, cohort_rows, cohort_row_bytes })
    }
}
