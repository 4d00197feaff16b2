//! The matrix product, in tiles that stay in registers, for any [`Vector`].
//!
//! A small batch uses each weight only a few times, so packing the weights would cost as much as
//! multiplying by them. There are therefore two kernels, one for each way that they can lie:
//! `dots` when both operands run along `k`, and `panels` when `b` runs along `n`.
//!
//! Everything is inlined into a caller that enables the instruction set. A closure would not
//! inherit it, which is why the loops are written out.

#![allow(unsafe_code, clippy::needless_range_loop)]

use crate::Func;
use crate::simd::Vector;

/// The values in a packed block of `b`, which should stay in the first-level cache.
pub const PACKED: usize = 8192;
/// How many rows of `b` a block has when it is packed, and when it is read in place. In place,
/// each row is a stream of its own for the prefetcher to follow.
const PACKED_DEPTH: usize = 128;
const STREAMED_DEPTH: usize = 16;
/// Packing pays once more rows of `a` than this reuse the block.
const THIN: usize = 16;
/// The stretch of `k` that `dots` covers at once.
const DOT_DEPTH: usize = 1024;
/// From this length on, `dots` is the faster even where packing would pay.
const LONG_DOT: usize = 512;
/// Vectors across a tile of `panels`.
const WIDE: usize = 2;
const MOST_LANES: usize = 8;

#[derive(Clone, Copy)]
pub struct Matrix {
    pub start: *const f32,
    pub row: usize,
    pub column: usize,
}

impl Matrix {
    #[inline(always)]
    fn at(self, row: usize, column: usize) -> *const f32 {
        self.start.wrapping_add(row * self.row + column * self.column)
    }

    #[inline(always)]
    fn from(self, row: usize, column: usize) -> Self {
        Self { start: self.at(row, column), ..self }
    }

    fn transposed(self) -> Self {
        Self { start: self.start, row: self.column, column: self.row }
    }
}

/// What becomes of the sums: `out = gate(relu(addend + scale * sum))`.
#[derive(Clone, Copy)]
pub struct Finish {
    pub out: Matrix,
    pub scale: f32,
    pub addend: Option<Matrix>,
    pub relu: bool,
    pub gate: Option<Matrix>,
}

#[derive(Clone, Copy)]
pub struct Problem {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: Matrix,
    pub b: Matrix,
    pub finish: Finish,
}

impl Problem {
    /// The same sums, by `(a × b)ᵀ = bᵀ × aᵀ`.
    pub fn transposed(self) -> Self {
        let Self { m, n, k, a, b, finish } = self;
        let finish = Finish {
            out: finish.out.transposed(),
            addend: finish.addend.map(Matrix::transposed),
            gate: finish.gate.map(Matrix::transposed),
            ..finish
        };
        Self { m: n, n: m, k, a: b.transposed(), b: a.transposed(), finish }
    }

    /// The part that covers `depth` steps of `k` from `start`. Parts are solved in order: each
    /// adds to what the one before wrote, and only the last applies Relu and the gate.
    fn part(&self, start: usize, depth: usize) -> Self {
        let k = depth.min(self.k - start);
        let mut finish = self.finish;
        if start > 0 {
            finish.addend = Some(finish.out);
        }
        if start + k < self.k {
            (finish.relu, finish.gate) = (false, None);
        }
        Self { k, a: self.a.from(0, start), b: self.b.from(start, 0), finish, ..*self }
    }
}

impl Finish {
    fn takes_vectors(&self) -> bool {
        self.out.column == 1
            && self.addend.is_none_or(|addend| addend.column <= 1)
            && self.gate.is_none_or(|gate| gate.column == 1)
    }

    /// Finishes `sums`, which lie along `row` from `column` on.
    ///
    /// # Safety
    ///
    /// Those positions must be inside the matrices.
    #[inline(never)]
    unsafe fn scalars(&self, sums: &[f32], row: usize, column: usize) {
        for (column, sum) in (column..).zip(sums) {
            // SAFETY: passed on to the caller.
            unsafe {
                let addend = self.addend.map_or(0.0, |addend| *addend.at(row, column));
                let mut value = addend + self.scale * sum;
                if self.relu {
                    value = Func::Relu.apply(value, 0.0);
                }
                if let Some(gate) = self.gate {
                    value = Func::Gate.apply(value, *gate.at(row, column));
                }
                *self.out.at(row, column).cast_mut() = value;
            }
        }
    }

    /// Finishes a whole tile whose corner is at `row` and `column`.
    ///
    /// # Safety
    ///
    /// The tile must be inside the matrices, and `takes_vectors` must hold.
    #[inline(always)]
    unsafe fn vectors<V: Vector, const ROWS: usize>(
        &self,
        sums: [[V; WIDE]; ROWS],
        row: usize,
        column: usize,
    ) {
        // SAFETY: passed on to the caller.
        unsafe {
            let scale = V::splat(self.scale);
            for i in 0..ROWS {
                let mut values = [V::splat(0.0); WIDE];
                if let Some(addend) = self.addend {
                    let from = addend.at(row + i, column);
                    values = if addend.column == 0 { [V::splat(*from); WIDE] } else { load(from) };
                }
                for j in 0..WIDE {
                    values[j] = values[j].add_product(scale, sums[i][j]);
                }
                if self.relu {
                    for j in 0..WIDE {
                        values[j] = values[j].relu();
                    }
                }
                if let Some(gate) = self.gate {
                    let gates: [V; WIDE] = load(gate.at(row + i, column));
                    for j in 0..WIDE {
                        values[j] = values[j].gate(gates[j]);
                    }
                }
                store(values, self.out.at(row + i, column).cast_mut());
            }
        }
    }
}

#[inline(always)]
unsafe fn load<V: Vector>(from: *const f32) -> [V; WIDE] {
    // SAFETY: the caller has `WIDE` vectors there.
    unsafe { [V::load(from), V::load(from.add(V::LANES))] }
}

#[inline(always)]
unsafe fn store<V: Vector>(values: [V; WIDE], to: *mut f32) {
    for j in 0..WIDE {
        // SAFETY: the caller has room for `WIDE` vectors there.
        unsafe { values[j].store(to.add(j * V::LANES)) }
    }
}

/// `TALL` is the height of a tile of `panels`; `ROWS` and `COLUMNS` are the size of one of `dots`.
///
/// # Safety
///
/// The processor must have `V`. No extent may be 0, every matrix must be valid over its extents,
/// and `out` for writing too. `packed` must be valid for writing [`PACKED`] values.
#[inline(always)]
pub unsafe fn solve<V: Vector, const TALL: usize, const ROWS: usize, const COLUMNS: usize>(
    problem: &Problem,
    packed: *mut f32,
) {
    let &Problem { m, n, k, a, b, .. } = problem;
    // A dot product ends in a sum across its vector, which a short one does not repay.
    let shortest_dot = if m.min(n) > THIN { LONG_DOT } else { 8 * V::LANES };
    // SAFETY: the parts cover the problem's own extents.
    unsafe {
        if a.column == 1 && b.row == 1 && k >= shortest_dot {
            for start in (0..k).step_by(DOT_DEPTH) {
                dots::<V, ROWS, COLUMNS>(&problem.part(start, DOT_DEPTH));
            }
        } else {
            let in_place = b.column == 1 && (m <= THIN || k <= STREAMED_DEPTH);
            let depth = if in_place { STREAMED_DEPTH } else { PACKED_DEPTH };
            let depth = k.div_ceil(k.div_ceil(depth));
            for start in (0..k).step_by(depth) {
                panels::<V, TALL>(&problem.part(start, depth), in_place, packed);
            }
        }
    }
}

/// Each sum is a dot product of two contiguous rows.
#[inline(always)]
unsafe fn dots<V: Vector, const ROWS: usize, const COLUMNS: usize>(problem: &Problem) {
    let &Problem { m, n, k, a, b, ref finish } = problem;
    let whole = k - k % V::LANES;
    for column in (0..n).step_by(COLUMNS) {
        // A tile that hangs over an edge repeats the last row or column, and drops those sums.
        let mut right = [b.start; COLUMNS];
        for j in 0..COLUMNS {
            right[j] = b.at(0, (column + j).min(n - 1));
        }
        for row in (0..m).step_by(ROWS) {
            let mut left = [a.start; ROWS];
            for i in 0..ROWS {
                left[i] = a.at((row + i).min(m - 1), 0);
            }
            // SAFETY: each pointer starts a run of `k` values, and only sums inside the output
            // are finished.
            unsafe {
                let mut sums = [[V::splat(0.0); COLUMNS]; ROWS];
                let mut at = 0;
                while at < whole {
                    let mut lefts = [V::splat(0.0); ROWS];
                    for i in 0..ROWS {
                        lefts[i] = V::load(left[i].add(at));
                    }
                    for j in 0..COLUMNS {
                        let right = V::load(right[j].add(at));
                        for i in 0..ROWS {
                            sums[i][j] = sums[i][j].add_product(lefts[i], right);
                        }
                    }
                    at += V::LANES;
                }
                let mut totals = [[0.0; COLUMNS]; ROWS];
                for i in 0..ROWS {
                    for j in 0..COLUMNS {
                        totals[i][j] = sums[i][j].sum();
                    }
                }
                for i in 0..ROWS.min(m - row) {
                    for at in whole..k {
                        for j in 0..COLUMNS {
                            totals[i][j] += *left[i].add(at) * *right[j].add(at);
                        }
                    }
                    finish.scalars(&totals[i][..COLUMNS.min(n - column)], row + i, column);
                }
            }
        }
    }
}

/// Some columns of `b`, as panels that are one tile wide.
struct Block {
    column: usize,
    width: usize,
    first: *const f32,
    /// From one panel to the next, and from one row of a panel to the next.
    panel: usize,
    row: usize,
}

/// Each value of `a` is spread over a vector, and multiplies a row of a panel of `b`.
#[inline(always)]
unsafe fn panels<V: Vector, const TALL: usize>(
    problem: &Problem,
    in_place: bool,
    packed: *mut f32,
) {
    let &Problem { m, n, k, b, .. } = problem;
    let tile = WIDE * V::LANES;
    let most = PACKED / k / tile * tile;
    let mut column = 0;
    while column < n {
        let width = most.min(n - column);
        // SAFETY: a block in place has only whole panels, a packed one has at most `PACKED`
        // values, and the strips stay within `m`.
        unsafe {
            let block = if in_place && width >= tile {
                let width = width - width % tile;
                Block { column, width, first: b.at(0, column), panel: tile, row: b.row }
            } else {
                pack::<V>(b.from(0, column), k, width, packed);
                Block { column, width, first: packed, panel: tile * k, row: tile }
            };
            let mut row = 0;
            while row < m {
                row += match m - row {
                    left if left >= TALL => strip::<V, TALL>(problem, &block, row),
                    4.. => strip::<V, 4>(problem, &block, row),
                    2.. => strip::<V, 2>(problem, &block, row),
                    _ => strip::<V, 1>(problem, &block, row),
                };
            }
            column += block.width;
        }
    }
}

/// Copies `depth` rows of `width` columns into panels, the last of them padded with zeros.
#[inline(always)]
unsafe fn pack<V: Vector>(b: Matrix, depth: usize, width: usize, packed: *mut f32) {
    let tile = WIDE * V::LANES;
    for row in 0..depth {
        for column in (0..width).step_by(tile) {
            // SAFETY: reads stay within `width`, and the caller has room for whole panels.
            unsafe {
                let to = packed.add(column * depth + row * tile);
                if b.column == 1 && column + tile <= width {
                    store(load::<V>(b.at(row, column)), to);
                } else {
                    store([V::splat(0.0); WIDE], to);
                    for j in 0..tile.min(width - column) {
                        *to.add(j) = *b.at(row, column + j);
                    }
                }
            }
        }
    }
}

/// Solves `ROWS` rows across a block, and gives `ROWS`.
#[inline(always)]
unsafe fn strip<V: Vector, const ROWS: usize>(
    problem: &Problem,
    block: &Block,
    row: usize,
) -> usize {
    let &Problem { k, a, ref finish, .. } = problem;
    let tile = WIDE * V::LANES;
    let takes_vectors = finish.takes_vectors();
    for panel in 0..block.width.div_ceil(tile) {
        // SAFETY: the caller has `ROWS` rows from `row` on, each panel has `k` whole rows, and
        // only sums inside the block are finished.
        unsafe {
            let mut sums = [[V::splat(0.0); WIDE]; ROWS];
            let mut left = a.at(row, 0);
            let mut right = block.first.add(panel * block.panel);
            for _ in 0..k {
                let rights: [V; WIDE] = load(right);
                for i in 0..ROWS {
                    let value = V::splat(*left.add(i * a.row));
                    for j in 0..WIDE {
                        sums[i][j] = sums[i][j].add_product(value, rights[j]);
                    }
                }
                left = left.wrapping_add(a.column);
                right = right.wrapping_add(block.row);
            }
            let (column, width) = (block.column + panel * tile, block.width - panel * tile);
            if takes_vectors && width >= tile {
                finish.vectors(sums, row, column);
                continue;
            }
            let mut spilled = [[0.0; WIDE * MOST_LANES]; ROWS];
            for i in 0..ROWS {
                store(sums[i], spilled[i].as_mut_ptr());
            }
            for i in 0..ROWS {
                finish.scalars(&spilled[i][..width.min(tile)], row + i, column);
            }
        }
    }
    ROWS
}
