//! Bounds the values of each tensor of a forward pass, for any weights and any data, which shows
//! the tensors that are probabilities or their logarithms.
//!
//! Intervals do for a sigmoid, a clamp or a mean. A softmax that is written out and a mixture stay
//! below 1 only because their terms depend on each other, so those are recognized by their form.

use crate::ir::{Bounds, Func, Id, Op, Reduction, RowFunc, Tape, around};
use crate::limits;

/// How far past 1 a probability may be, as after `p + 1e-6` or a rounded mean.
const SLACK: f32 = 1e-3;
const MOST_SHARES: usize = 8;
const ALL_PARTS: u64 = u64::MAX;

/// Says that a value is at most `factor` times some parts of a whole, all of which add up to 1.
#[derive(Clone, Copy)]
struct Share {
    whole: Id,
    /// The entries of a softmax; or 0, where the two parts are `whole` and `1 - whole`.
    count: usize,
    /// A bit for each part, or [`ALL_PARTS`] where the value has an entry for each.
    parts: u64,
    factor: f32,
}

#[derive(Clone)]
pub struct Range {
    low: f32,
    high: f32,
    /// How many logarithms of probabilities it is the sum of.
    logs: f32,
    /// Those of a logarithm are its exponential's.
    shares: Vec<Share>,
    /// The tensor whose values it only reshapes or repeats.
    pub core: Id,
    /// If this node makes values add up to 1: how far apart they are, and how many.
    pub normalizes: Option<(usize, usize)>,
}

impl Range {
    pub fn is_probability(&self) -> bool {
        self.low >= 0.0 && self.high <= 1.0 + SLACK
    }

    pub fn is_logarithm(&self) -> bool {
        (self.logs - 1.0).abs() <= SLACK
    }

    /// Whether it may be a sum of probabilities or of their logarithms, on the way to their mean.
    pub fn is_sum(&self) -> bool {
        self.logs > 0.0 || (self.low >= 0.0 && self.high.is_finite())
    }

    fn is_constant(&self) -> bool {
        self.low == self.high
    }

    fn set(&mut self, low: f32, high: f32) {
        (self.low, self.high) = (low, high);
    }

    /// Adds the shares of `x` times a number of at most `factor`.
    fn take_shares(&mut self, x: &Range, factor: f32) {
        let own = Share { whole: x.core, count: 0, parts: 1, factor: 1.0 };
        for share in x.is_probability().then_some(&own).into_iter().chain(&x.shares) {
            self.share(Share { factor: share.factor * factor, ..*share });
        }
    }

    fn share(&mut self, share: Share) {
        if self.shares.len() < MOST_SHARES {
            self.shares.push(share);
        }
    }

    /// Becomes a sum of so many values of its present range.
    fn add_up(&mut self, count: usize) {
        let times = count as f32;
        (self.low, self.high, self.logs) = (self.low * times, self.high * times, self.logs * times);
        for share in std::mem::take(&mut self.shares) {
            if (share.count, share.parts) == (count, ALL_PARTS) && self.logs == 0.0 {
                self.high = self.high.min(share.factor);
            }
        }
    }

    /// Becomes `func` of two tensors, for a function that is monotonic in each.
    #[inline(never)]
    fn corners(&mut self, func: Func, a: &Range, b: &Range) {
        self.set(f32::INFINITY, f32::NEG_INFINITY);
        for corner in 0..4 {
            // `min` and `max` pass over the NaN of 0 times infinity.
            let value = func.apply([a.low, a.high][corner % 2], [b.low, b.high][corner / 2]);
            self.set(self.low.min(value), self.high.max(value));
        }
    }

    fn multiply(&mut self, a: &Range, b: &Range) {
        self.corners(Func::Mul, a, b);
        for (x, other) in [(a, b), (b, a)] {
            if x.low >= 0.0 && other.low >= 0.0 {
                self.take_shares(x, other.high);
            } else if other.is_constant() {
                self.logs += x.logs * other.low.max(0.0);
            }
        }
    }
}

/// The shares that cover both tensors, which hold different parts of one whole.
fn joint_shares(a: &Range, b: &Range) -> Vec<Share> {
    let [a, b] = [a, b].map(|x| {
        let mut all = Range { shares: Vec::new(), ..*x };
        if x.low >= 0.0 {
            all.take_shares(x, 1.0);
        }
        all.shares
    });
    let joined = a.iter().filter_map(|a| {
        let fits = |b: &&Share| (a.whole, a.count, a.parts & b.parts) == (b.whole, b.count, 0);
        let b = b.iter().find(fits)?;
        Some(Share { parts: a.parts | b.parts, factor: a.factor.max(b.factor), ..*a })
    });
    joined.collect()
}

/// The range of each node of a tape, as far as it has been walked.
struct Walk<'a> {
    tape: &'a Tape,
    ranges: Vec<Range>,
}

pub fn ranges(tape: &Tape) -> Vec<Range> {
    let mut walk = Walk { tape, ranges: Vec::new() };
    for index in 0..tape.nodes.len() {
        let range = walk.node(Id(index));
        walk.ranges.push(range);
    }
    walk.ranges
}

impl Walk<'_> {
    fn node(&self, id: Id) -> Range {
        let node = &self.tape.nodes[id.0];
        let (low, high) = (f32::NEG_INFINITY, f32::INFINITY);
        let mut y = Range { low, high, logs: 0.0, shares: Vec::new(), core: id, normalizes: None };
        let (Some(&first), Some(&last)) = (node.args.first(), node.args.last()) else {
            if let Op::Constant(values) = &node.op
                && values.len() <= limits::FOLDED_AT_ONCE
            {
                y.set(high, low);
                values.iter().for_each(|&value| y.set(y.low.min(value), y.high.max(value)));
            } else if self.tape.bounds(id) == Bounds::BOOLEAN {
                // A boolean input, such as a mask of padding.
                y.set(0.0, 1.0);
            }
            return y;
        };
        let (a, b) = (&self.ranges[first.0], &self.ranges[last.0]);
        let like_a = Range { core: id, normalizes: None, ..a.clone() };
        match node.op {
            Op::Reshape | Op::Broadcast => return Range { core: a.core, ..like_a },
            Op::Map(Func::Abs) if a.low >= 0.0 => return Range { core: a.core, ..like_a },
            Op::Map(Func::Mul | Func::Div | Func::Pow) if (b.low, b.high) == (1.0, 1.0) => {
                return Range { core: a.core, ..like_a };
            }
            Op::Take
            | Op::Permute(_)
            | Op::Detach
            | Op::MaxPool(_)
            | Op::Reduce(Reduction::Max) => y = like_a,
            Op::Slice { axis, start } => {
                y = like_a;
                let (before, len) = (self.tape.nodes[first.0].shape[axis], node.shape[axis]);
                for share in y.shares.iter_mut().filter(|share| share.parts == ALL_PARTS) {
                    if share.count == before && len == 1 && start < 63 {
                        share.parts = 1 << start;
                    }
                }
            }
            Op::Concat { axis } => {
                y = Range { shares: Vec::new(), ..like_a };
                for part in node.args.iter().map(|part| &self.ranges[part.0]) {
                    y.set(y.low.min(part.low), y.high.max(part.high));
                    y.logs = if part.logs == y.logs { y.logs } else { 0.0 };
                }
                // As in `cat([1 - p, p])`.
                if node.args.len() == 2 && !joint_shares(a, b).is_empty() {
                    y.normalizes = Some((around(&node.shape, axis)[2], node.shape[axis]));
                }
            }
            Op::Unfold(_) => y.set(a.low.min(0.0), a.high.max(0.0)),
            Op::Reduce(Reduction::Sum) => {
                y = like_a;
                y.add_up(self.tape.len(first) / self.tape.len(id));
            }
            Op::MatMul => {
                y.multiply(a, b);
                y.add_up(self.tape.nodes[first.0].shape[2]);
            }
            Op::Rows(RowFunc::Softmax) => {
                normalize(&mut y, 1, node.shape[node.shape.len() - 1], false)
            }
            Op::Map(func) => self.map(&mut y, func, first, last),
            _ => {}
        }
        y
    }

    fn map(&self, y: &mut Range, func: Func, first: Id, last: Id) {
        let (a, b) = (&self.ranges[first.0], &self.ranges[last.0]);
        match func {
            Func::Less | Func::AtMost | Func::Equal => y.set(0.0, 1.0),
            Func::Sin | Func::Cos => y.set(-1.0, 1.0),
            Func::Abs => y.set(0.0, a.high.max(-a.low)),
            Func::Sigmoid | Func::Tanh | Func::Erf | Func::Relu | Func::Softplus | Func::Sqrt => {
                y.corners(func, a, a)
            }
            Func::Pow if a.low >= 0.0 => y.corners(func, a, b),
            Func::Neg => {
                y.corners(func, a, a);
                // `logsigmoid` is lowered so.
                y.logs = self.args(first, Func::Softplus).is_some().into();
            }
            Func::Log if a.low >= 0.0 => {
                y.corners(func, a, a);
                y.logs = a.is_probability().into();
            }
            Func::Exp => {
                y.corners(func, a, a);
                if a.is_logarithm() {
                    y.shares.clone_from(&a.shares);
                }
            }
            Func::Max | Func::Min => {
                y.corners(func, a, b);
                y.logs = if a.is_constant() || b.is_constant() { a.logs.max(b.logs) } else { 0.0 };
            }
            Func::Gate | Func::Unless => {
                y.set(a.low.min(0.0), a.high.max(0.0));
                // `softplus` passes on the values above a threshold.
                if let (Func::Gate, Some([least, x])) = (func, self.args(last, Func::Less))
                    && self.is_same(x, first)
                {
                    y.low = y.low.max(self.ranges[least.0].low.min(0.0));
                }
                let parts = if func == Func::Gate { 1 } else { 2 };
                y.share(Share { whole: b.core, count: 0, parts, factor: a.high });
            }
            Func::Mul => {
                y.multiply(a, b);
                y.low = if first == last { y.low.max(0.0) } else { y.low };
            }
            // Python's `sum` starts from 0.
            Func::Add if (a.low, a.high) == (0.0, 0.0) => {
                *y = Range { normalizes: None, ..b.clone() }
            }
            Func::Add if (b.low, b.high) == (0.0, 0.0) => {
                *y = Range { normalizes: None, ..a.clone() }
            }
            Func::Add => {
                y.corners(func, a, b);
                y.logs = if a.logs > 0.0 && b.logs > 0.0 { a.logs + b.logs } else { 0.0 };
                y.shares = joint_shares(a, b);
                y.high = y.shares.iter().fold(y.high, |high, share| high.min(share.factor));
            }
            Func::Sub => {
                y.corners(func, a, b);
                if (a.low, a.high) == (1.0, 1.0) && b.is_probability() {
                    y.share(Share { whole: b.core, count: 0, parts: 2, factor: 1.0 });
                } else if let Some((stride, count)) = self.log_sum_exp(last, first) {
                    normalize(y, stride, count, true);
                }
            }
            Func::Div if b.low >= 0.0 || self.sum(last).is_some() => self.divide(y, first, last),
            _ => {}
        }
    }

    fn divide(&self, y: &mut Range, first: Id, last: Id) {
        let (a, b) = (&self.ranges[first.0], &self.ranges[last.0]);
        if b.low >= 0.0 {
            y.corners(Func::Div, a, b);
            if b.is_constant() && b.low > 0.0 {
                y.logs = a.logs / b.low;
                if a.low >= 0.0 {
                    y.take_shares(a, 1.0 / b.low);
                }
            }
        }
        if let Some((terms, stride, count)) = self.sum(last) {
            if a.low >= 0.0 && self.is_same(terms, first) {
                normalize(y, stride, count, false);
            } else if let Some(factors) =
                self.sum(first).and_then(|top| self.args(top.0, Func::Mul))
                && let Some(values) = self.beside(factors, terms)
            {
                // A weighted mean, as over the tokens that are not padding.
                let values = &self.ranges[values.0];
                y.set(values.low.min(0.0), values.high);
                y.logs = values.logs;
            }
        } else if let Some(terms) = self.args(last, Func::Add)
            && let Some(rest) = self.beside(terms, first)
            && a.low >= 0.0
            && self.ranges[rest.0].low >= 0.0
        {
            y.set(0.0, 1.0);
        }
    }

    /// The arguments of `x`, if it is this function of them.
    #[inline(never)]
    fn args(&self, x: Id, func: Func) -> Option<[Id; 2]> {
        let node = &self.tape.nodes[self.ranges[x.0].core.0];
        matches!(node.op, Op::Map(own) if own == func)
            .then(|| [node.args[0], node.args[node.args.len() - 1]])
    }

    /// The other of a pair that has `x`.
    fn beside(&self, [a, b]: [Id; 2], x: Id) -> Option<Id> {
        if self.is_same(a, x) { Some(b) } else { self.is_same(b, x).then_some(a) }
    }

    /// If `x` is a sum, perhaps kept from 0 by a small number: its terms, how far apart they are,
    /// and how many.
    fn sum(&self, mut x: Id) -> Option<(Id, usize, usize)> {
        if let Some([a, b]) = self.args(x, Func::Add).or(self.args(x, Func::Max)) {
            let is_floor = |x: Id| self.ranges[x.0].is_constant() && self.ranges[x.0].low >= 0.0;
            x = if is_floor(b) { a } else { is_floor(a).then_some(b)? };
        }
        let id = self.ranges[x.0].core;
        let node = &self.tape.nodes[id.0];
        let Op::Reduce(Reduction::Sum) = node.op else { return None };
        let (terms, shape) = (node.args[0], &self.tape.nodes[node.args[0].0].shape);
        let axis = (0..shape.len()).rfind(|&axis| shape[axis] != node.shape[axis])?;
        Some((terms, around(shape, axis)[2], self.tape.len(terms) / self.tape.len(id)))
    }

    /// If `total` is the logarithm of a sum of `exp(x)`: how far apart its terms are, and how many.
    fn log_sum_exp(&self, total: Id, x: Id) -> Option<(usize, usize)> {
        let shifted = self.args(total, Func::Add);
        let [sum, _] = self.args(shifted.map_or(total, |[log, _]| log), Func::Log)?;
        let (powers, stride, count) = self.sum(sum)?;
        let [mut exponents, _] = self.args(powers, Func::Exp)?;
        if let Some([_, peak]) = shifted {
            exponents = self.beside(self.args(exponents, Func::Sub)?, peak)?;
        }
        self.is_same(exponents, x).then_some((stride, count))
    }

    /// A module that writes `exp(x)` twice computes it twice.
    fn is_same(&self, a: Id, b: Id) -> bool {
        self.agree(a, b, 3)
    }

    fn agree(&self, a: Id, b: Id, depth: u32) -> bool {
        let [a, b] = [a, b].map(|x| self.ranges[x.0].core.0);
        let (one, other) = (&self.tape.nodes[a], &self.tape.nodes[b]);
        let is_alike = match (&one.op, &other.op) {
            (Op::Map(one), Op::Map(other)) => one == other,
            (Op::Reduce(Reduction::Max), Op::Reduce(Reduction::Max)) => true,
            _ => false,
        };
        let mut pairs = one.args.iter().zip(&other.args);
        a == b || (is_alike && depth > 0 && pairs.all(|(&a, &b)| self.agree(a, b, depth - 1)))
    }
}

/// Makes `y` a softmax, or its logarithm.
fn normalize(y: &mut Range, stride: usize, count: usize, is_logarithm: bool) {
    if is_logarithm {
        y.set(f32::NEG_INFINITY, 0.0)
    } else {
        y.set(0.0, 1.0)
    }
    (y.logs, y.normalizes) = (is_logarithm.into(), Some((stride, count)));
    y.share(Share { whole: y.core, count, parts: ALL_PARTS, factor: 1.0 });
}
