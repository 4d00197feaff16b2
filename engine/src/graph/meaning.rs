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

/// The most that a tensor depends on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Constants,
    Weights,
    Data,
}

pub fn meanings(tape: &Tape, outputs: &[Id]) -> Vec<Meaning> {
    let ranges = ranges(tape);
    let (mut sources, mut found) = (Vec::new(), Vec::new());
    for (index, node) in tape.nodes.iter().enumerate() {
        let own = match node.op {
            Op::Feed(_) => Source::Data,
            Op::Shared(_) => Source::Weights,
            _ => Source::Constants,
        };
        sources.push(node.args.iter().fold(own, |most, arg| most.max(sources[arg.0])));
        let range = &ranges[index];
        found.push(match range.normalizes {
            Some((stride, count)) => Some(Classes { stride, count, is_normalized: true }),
            None => follow(tape, Id(index), &found, &sources, &ranges).map(|classes| {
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
    sources: &[Source],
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
        // A product that mixes tokens or the nodes of a graph is no layer with new features.
        (Op::MatMul, &[groups, rows, columns]) => {
            let (inner, [left, right]) =
                (tape.nodes[first.0].shape[2], [first, last].map(|x| found[x.0]));
            match (sources[first.0] == Source::Data, sources[last.0]) {
                (true, Source::Constants | Source::Weights) => {
                    let mixes = sources[last.0] == Source::Constants
                        || left.is_some_and(|classes| inner > 1 && classes.stride >= inner);
                    features(1, columns).filter(|classes| classes.is_normalized || !mixes)
                }
                (false, _) if matches!(tape.nodes[ranges[last.0].core.0].op, Op::Unfold(_)) => {
                    features(columns, groups * rows)
                }
                // Weights on the left may also mix the predictions of several heads.
                (false, _)
                    if right
                        == Some(Classes {
                            stride: columns,
                            count: inner,
                            is_normalized: false,
                        }) =>
                {
                    features(columns, rows)
                }
                _ => right.filter(|classes| classes.stride * classes.count <= columns),
            }
        }
        (Op::Take, &[_, _, width]) if sources[first.0] != Source::Data => features(1, width),
        (Op::Map(_), _) => {
            // What is repeated, such as a bias or the weights of a mixture, has no say.
            let of = |x: Id| found[x.0].filter(|_| !matches!(tape.nodes[x.0].op, Op::Broadcast));
            match (of(first), of(last)) {
                (Some(a), Some(b)) if (a.stride, a.count) != (b.stride, b.count) => None,
                (Some(a), Some(b)) => Some(if a.is_normalized { a } else { b }),
                (a, b) => a.or(b),
            }
        }
        (&Op::Concat { axis }, shape) => carried(first).or(carried(last)).filter(|classes| {
            // What is stacked on a new last axis may be classes as well as steps.
            let is_stack = axis + 1 == shape.len() && shape[axis] == node.args.len();
            classes.is_normalized || !is_stack
        }),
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::Bounds;

    #[test]
    fn a_sigmoid_times_an_input_is_a_probability_only_if_that_is_boolean() {
        let mut tape = Tape::default();
        let [x, mask, count] =
            [0, 1, 2].map(|at| tape.push(Op::Feed(at), &[], vec![3, 4]).unwrap());
        tape.within(mask, Bounds::BOOLEAN);
        tape.within(count, Bounds(-9.0, 9.0));
        let chance = tape.unary(Func::Sigmoid, x).unwrap();
        let outputs = [(chance, mask), (chance, count), (chance, x), (x, mask)]
            .map(|(a, b)| tape.binary(Func::Mul, a, b).unwrap());
        let forms = Vec::from_iter(meanings(&tape, &outputs).iter().map(|one| one.form));
        assert_eq!(forms, [Form::Probabilities, Form::Logits, Form::Logits, Form::Logits]);
    }
}
