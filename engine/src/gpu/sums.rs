//! How products and reductions are shared out among workgroups and their threads.

use super::launch::{Launch, MATMUL, Parts, REDUCE, STRETCH, Stage, THREADS, Team};
use crate::ir::Reduction;
use crate::plan::{Axis, Product};

/// What the work is shaped for.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Adapter {
    /// It has few threads to fill and emulates barriers slowly, so threads share no work unless
    /// their loops would be too long.
    Software,
    /// About this many workgroups keep it busy.
    Hardware { groups: usize },
}

impl Adapter {
    /// WebGPU does not tell a GPU's size. This fills a large one, and costs a small one little.
    pub const HARDWARE: Self = Self::Hardware { groups: 256 };
    /// On this one, small products reach every tile, and are cut into parts too.
    pub const SMALL: Self = Self::Hardware { groups: 2 };

    /// The team for an item whose `len` values lie side by side.
    pub fn along(self, len: usize) -> Team {
        let each = if self == Self::Software { STRETCH } else { 6 };
        Team { lanes: len.div_ceil(each).next_power_of_two().min(THREADS), apart: 1 }
    }

    /// The team for each of `items` that lie side by side, so that their values do not.
    fn across(self, items: usize, len: usize) -> Team {
        let most = match self {
            Self::Software => THREADS,
            // Eight floats are the least that a GPU reads from its memory.
            Self::Hardware { groups } => {
                (groups * THREADS).div_ceil(items).min(THREADS / items.min(8))
            }
        };
        let lanes = self.along(len).lanes.min(most.next_power_of_two());
        Team { lanes, apart: THREADS / lanes }
    }

    /// Cuts sums on which `busy` workgroups would each take `terms / step` turns.
    fn parts(self, busy: usize, terms: usize, step: usize) -> Parts {
        let turns = terms / step;
        let wanted = match self {
            // The second dispatch takes about as long as 16 turns.
            Self::Hardware { groups } if turns > 24 => (groups / busy).min(turns / 4),
            _ => 1,
        };
        Parts::new(terms, wanted.max(turns.div_ceil(STRETCH / 2)), step)
    }
}

pub fn count(axes: &[Axis]) -> usize {
    axes.iter().map(|axis| axis.len).product()
}

/// The settings of `strided.wgsl`.
pub fn strided([operation, kept, len]: [usize; 3], axes: &[Axis]) -> Vec<usize> {
    let header = [operation, axes.len(), kept, len];
    let axes = axes.iter().flat_map(|&Axis { len, strides }| [len, strides[0], strides[1], 0]);
    header.into_iter().chain(axes).collect()
}

pub fn reduce(reduction: Reduction, axes: &[Axis], adapter: Adapter) -> Vec<Launch> {
    let (mut kept, reduced): (Vec<Axis>, Vec<Axis>) =
        axes.iter().partition(|axis| axis.strides[1] != 0);
    let (results, len) = (count(&kept), count(&reduced));
    let launch = |kept: &[Axis], reduced: &[Axis], team, parts: Parts, stage| {
        let header = [usize::from(reduction == Reduction::Max), kept.len(), count(reduced)];
        let settings = strided(header, &[kept, reduced].concat());
        Launch {
            team,
            parts,
            stage,
            ..Launch::new(REDUCE, "reduce", results * parts.count, settings)
        }
    };
    let is_along = reduced.last().is_some_and(|axis| axis.strides[0] == 1);
    let team = if is_along { adapter.along(len) } else { adapter.across(results, len) };
    let parts = adapter.parts(results.div_ceil(THREADS / team.lanes), len, team.lanes);
    if parts.count == 1 {
        return vec![launch(&kept, &reduced, team, parts, Stage::Only)];
    }

    let first = launch(&kept, &reduced, team, parts, Stage::First(results * parts.count));
    let mut stride = 1;
    for axis in kept.iter_mut().rev() {
        axis.strides[0] = stride;
        stride *= axis.len;
    }
    let reduced = [Axis { len: parts.count, strides: [results, 0] }];
    let (team, whole) = (adapter.across(results, parts.count), Parts::new(parts.count, 1, 1));
    vec![first, launch(&kept, &reduced, team, whole, Stage::Second)]
}

pub fn matmul(product: &Product, adapter: Adapter) -> Vec<Launch> {
    // Threads side by side write a row, so an output that lies by columns is computed transposed.
    let swaps = product.out[1] < product.out[2] && product.m > 1;
    let product = &if swaps { transposed(product) } else { *product };
    let &Product { batch, m, n, k, .. } = product;
    let tiles = |side: usize| batch * m.div_ceil(side) * n.div_ceil(side);
    let side = match adapter {
        Adapter::Hardware { groups } if k >= 8 => {
            // A larger tile reads less for each sum, if it is mostly used and there are enough.
            let suits =
                |&side: &usize| m.min(n) > side / 2 && tiles(side) * (1 + k / 512) >= groups;
            Some([128, 64].into_iter().find(suits).unwrap_or(if m.min(n) > 8 { 32 } else { 8 }))
        }
        _ => None,
    };
    let parts = match side {
        Some(side) => adapter.parts(tiles(side), k, 4 * THREADS / side),
        None => adapter.parts(tiles(4), k, 1),
    };
    let launch = |product: &Product, stage| match side {
        Some(side) => {
            let launch = Launch::new(MATMUL, "tiled", tiles(side) * parts.count, settings(product));
            Launch { side, team: Team { lanes: THREADS, apart: 1 }, parts, stage, swaps, ..launch }
        }
        None => {
            let launch = Launch::new(MATMUL, "direct", tiles(4) * parts.count, settings(product));
            Launch { parts, stage, swaps, ..launch }
        }
    };
    if parts.count == 1 {
        return vec![launch(product, Stage::Only)];
    }

    let (sums, plain) = (batch * m * n, Product { out: [m * n, n, 1], relu: false, ..*product });
    let second =
        Launch::new(MATMUL, "add_parts", sums, settings(&Product { k: parts.count, ..*product }));
    vec![
        launch(&plain, Stage::First(sums * parts.count)),
        Launch { team: adapter.across(sums, parts.count), stage: Stage::Second, ..second },
    ]
}

fn transposed(p: &Product) -> Product {
    let [a, b, c, gate, out] = [p.b, p.a, p.c, p.gate, p.out].map(|[x, y, z]| [x, z, y]);
    Product { m: p.n, n: p.m, a, b, c, gate, out, ..*p }
}

fn settings(&Product { m, n, k, a, b, c, gate, out, relu, .. }: &Product) -> Vec<usize> {
    let strides = [a, b, c, gate, out].into_iter().flat_map(|[x, y, z]| [x, y, z, 0]);
    [m, n, k, usize::from(relu)].into_iter().chain(strides).collect()
}
