//! Runs a model at other batch sizes than the one that its exporter baked into its constants.
//!
//! The graph is lowered once at the baked size, where its constants are right, and each `Reshape`
//! and `Expand` is recorded. A second lowering at another size follows the batch from tensor to
//! tensor, and so finds the axis of each recorded shape that must change with it. Later lowerings
//! only apply what it found, since in a batch of one row there is nothing to follow.

use std::collections::HashMap;

use crate::ir::{Id, Op, Tape, around};

/// What a `Reshape` or an `Expand` did.
#[derive(Clone)]
pub struct Record {
    pub input: Vec<usize>,
    /// As the file gives it, with any 0 and -1.
    pub target: Vec<i64>,
    pub output: Vec<usize>,
    /// The axis of the output that holds the batch.
    pub axis: Option<usize>,
}

#[derive(Clone)]
pub struct Baked {
    pub rows: usize,
    /// By the node's position in the graph.
    pub records: HashMap<usize, Record>,
    /// Whether a tensor without rows that is expanded to the baked size is taken to get rows, as a
    /// learned first token does.
    pub expands_to_rows: bool,
    pub is_settled: bool,
}

/// Where a tensor has the batch: on which axis, and how many entries of it are one row apart.
type Position = (usize, usize);

/// What one lowering has seen of the batch.
#[derive(Default)]
pub struct Batch {
    pub records: HashMap<usize, Record>,
    /// By node, for as many as have been asked about.
    positions: Vec<Option<Position>>,
    /// Whether some function paired values of different rows.
    pub mixes_rows: bool,
    /// Whether rows were chosen by their index, or multiplied with each other. In an example of
    /// one row, the `arange` or `eye` that goes with that looks like a number to broadcast.
    pub crosses_rows: bool,
    /// Whether rows were reduced, after which a model often divides by their number.
    pub pools_rows: bool,
}

impl Baked {
    /// From the lowering at the baked size.
    pub fn new(rows: usize, seen: &Batch, expands_to_rows: bool) -> Self {
        Self { rows, records: seen.records.clone(), expands_to_rows, is_settled: false }
    }

    /// Keeps what the second lowering found.
    pub fn settle(&mut self, seen: &Batch) {
        for (node, record) in &mut self.records {
            record.axis = seen.records.get(node).and_then(|record| record.axis);
        }
        self.is_settled = true;
    }
}

/// The position in `shape` of a batch of `rows` whose rows are `stride` values apart.
pub fn locate(shape: &[usize], stride: usize, rows: usize) -> impl Iterator<Item = Position> {
    (0..shape.len()).filter_map(move |axis| {
        let [_, len, inner] = around(shape, axis);
        let fits = stride.is_multiple_of(inner)
            && len.is_multiple_of((stride / inner).saturating_mul(rows));
        fits.then(|| (axis, stride / inner))
    })
}

impl Batch {
    /// Where `x` has the batch, if anywhere. `rows` is at least 2.
    pub fn position(&mut self, tape: &Tape, x: Id, rows: usize) -> Option<Position> {
        for node in tape.nodes.iter().take(x.0 + 1).skip(self.positions.len()) {
            let of = |which: usize| self.positions[node.args.get(which)?.0];
            let position = match node.op {
                Op::Feed(_) => Some((0, 1)),
                Op::Reshape => of(0).and_then(|(axis, apart)| {
                    let stride = apart * around(&tape.nodes[node.args[0].0].shape, axis)[2];
                    locate(&node.shape, stride, rows).next()
                }),
                Op::Permute(ref order) => of(0).and_then(|(axis, apart)| {
                    Some((order.iter().position(|&from| from == axis)?, apart))
                }),
                Op::MatMul => {
                    self.crosses_rows |= of(0).zip(of(1)).is_some_and(|(a, b)| a.0 + b.0 > 0);
                    of(0).filter(|at| at.0 != 2).or(of(1).filter(|at| at.0 != 1))
                }
                Op::Take => {
                    self.crosses_rows |= of(0).is_some_and(|at| at.0 == 1);
                    of(1).or(of(0).filter(|at| at.0 != 1))
                }
                Op::Unfold(_) => of(0).map(|(_, apart)| (3, apart)),
                Op::Fold(_) => of(0).map(|(_, apart)| (1, apart)),
                Op::Map(_) => {
                    self.mixes_rows |= of(0).zip(of(1)).is_some_and(|(a, b)| a != b);
                    of(0).or(of(1))
                }
                _ => (0..node.args.len()).find_map(of),
            };
            // A reduction or a slice may have left no rows.
            let has_rows = |&(axis, apart): &Position| {
                node.shape
                    .get(axis)
                    .is_some_and(|len| len.is_multiple_of(apart.saturating_mul(rows)))
            };
            let kept = position.filter(has_rows);
            if kept.is_none() && of(0).is_some() {
                self.crosses_rows |= matches!(node.op, Op::Slice { .. });
                self.pools_rows |= matches!(node.op, Op::Reduce(_) | Op::MatMul | Op::Scan(_));
            }
            self.positions.push(kept);
        }
        self.positions[x.0]
    }
}
