//! What a model's outputs are to a loss: logits or probabilities, and where their classes are.

use super::ranges::{Range, ranges};
use crate::ir::{Func, Id, Op, Tape, around};

/// What an output's values are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Logits,
    Probabilities,
    LogProbabilities,
}

#[derive(Clone, Copy)]
pub struct Meaning {
    /// Of each value by itself.
    pub form: Form,
    /// The axis that the model shows its classes to be on.
    pub classes: Option<Classes>,
}

/// An axis in row-major order, which reshaping does not move.
#[derive(Clone, Copy, PartialEq)]
pub struct Classes {
    /// How far apart its entries are.
    pub stride: usize,
    pub count: usize,
    /// Whether a softmax was taken over it. Else it holds a layer's features or channels.
    pub is_normalized: bool,
}

pub fn meanings(tape: &Tape, outputs: &[Id]) -> Vec<Meaning> {
    let ranges = ranges(tape);
    let (mut has_data, mut found) = (Vec::new(), Vec::new());
    for (index, node) in tape.nodes.iter().enumerate() {
        let is_input = matches!(node.op, Op::Feed(_));
        has_data.push(is_input || node.args.iter().any(|arg| has_data[arg.0]));
        let range = &ranges[index];
        found.push(match range.normalizes {
            Some((stride, count)) => Some(Classes { stride, count, is_normalized: true }),
            None => follow(tape, Id(index), &found, &has_data, &ranges).map(|classes| {
                let squashes = matches!(node.op, Op::Map(Func::Sigmoid | Func::Tanh));
                let is_normalized = classes.is_normalized && range.is_sum() && !squashes;
                Classes { is_normalized, ..classes }
            }),
        });
    }
    let meaning = |output: &Id| {
        let (range, shape) = (&ranges[output.0], &tape.nodes[output.0].shape);
        let form = match range.is_probability() {
            true => Form::Probabilities,
            false if range.is_logarithm() => Form::LogProbabilities,
            false => Form::Logits,
        };
        // Only axis 1, where PyTorch takes classes, makes features more than a guess.
        let classes = found[output.0].filter(|classes: &Classes| {
            let is_sure = classes.is_normalized && form != Form::Logits;
            (1..shape.len()).any(|axis| {
                around(shape, axis)[1..] == [classes.count, classes.stride]
                    && (is_sure || axis == 1)
            })
        });
        Meaning { form, classes: classes.filter(|classes| classes.count > 1) }
    };
    outputs.iter().map(meaning).collect()
}

/// Where a node has the features of the last layer before it, or the axis of the last softmax.
fn follow(
    tape: &Tape,
    id: Id,
    found: &[Option<Classes>],
    has_data: &[bool],
    ranges: &[Range],
) -> Option<Classes> {
    let node = &tape.nodes[id.0];
    let (&first, &last) = (node.args.first()?, node.args.last()?);
    let carried = |from: Id| carry(found[from.0]?, &tape.nodes[from.0].shape, tape, id);
    let features = |stride, count| {
        // A fixed matrix may add up probabilities, which stay such if their range does.
        let is_normalized = found[first.0].is_some_and(|classes| classes.is_normalized);
        Some(Classes { stride, count, is_normalized })
    };
    match (&node.op, &node.shape[..]) {
        (Op::Reshape, _) => found[first.0],
        (Op::MatMul, &[groups, rows, columns]) => match (has_data[first.0], has_data[last.0]) {
            (true, false) => features(1, columns),
            (false, _) if matches!(tape.nodes[ranges[last.0].core.0].op, Op::Unfold(_)) => {
                features(columns, groups * rows)
            }
            // Weights on the left may also mix the predictions of several heads.
            (false, _) if !found[last.0].is_some_and(|classes| classes.is_normalized) => {
                features(columns, rows)
            }
            _ => found[last.0].filter(|classes| classes.stride * classes.count <= columns),
        },
        (Op::Take, &[_, _, width]) if !has_data[first.0] => features(1, width),
        (Op::Map(_), _) => {
            // What is repeated, such as a bias or the weights of a mixture, has no say.
            let of = |x: Id| found[x.0].filter(|_| !matches!(tape.nodes[x.0].op, Op::Broadcast));
            match (of(first), of(last)) {
                (Some(a), Some(b)) if (a.stride, a.count) != (b.stride, b.count) => None,
                (Some(a), Some(b)) => Some(if a.is_normalized { a } else { b }),
                (a, b) => a.or(b),
            }
        }
        (Op::Concat { .. }, _) => carried(first).or(carried(last)),
        _ => carried(first),
    }
}

/// Follows an axis from a tensor of shape `from` through a node that moves or resizes axes.
fn carry(classes: Classes, from: &[usize], tape: &Tape, id: Id) -> Option<Classes> {
    let node = &tape.nodes[id.0];
    let old = (0..from.len()).find(|&axis| around(from, axis)[2] <= classes.stride)?;
    let [_, len, inner] = around(from, old);
    let new = match &node.op {
        Op::Permute(order) => order.iter().position(|&axis| axis == old)?,
        _ if from.len() == node.shape.len() || (old == 0 && !node.shape.is_empty()) => old,
        _ => return None,
    };
    let [_, new_len, new_inner] = around(&node.shape, new);
    let apart = classes.stride / inner;
    let count = if (apart, classes.count) == (1, len) { new_len } else { classes.count };
    let fits = len.is_multiple_of(apart * classes.count) && new_len.is_multiple_of(apart * count);
    (fits && count > 1).then_some(Classes { stride: apart * new_inner, count, ..classes })
}
