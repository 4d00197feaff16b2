//! Finds the values of the data that are used as indexes, so that they can be checked beforehand.

use super::Forward;
use crate::Port;
use crate::ir::{Id, Node, Op, Tape};

/// How many steps back through the tape may be taken in all. An index that is not followed back to
/// the data still cannot go unnoticed: out of range, it gives NaN.
const MOST_STEPS: usize = 1 << 22;

/// For each input, the number below which each value of a row must be, or nothing if none is an
/// index. `usize::MAX` marks a value that is not one.
pub fn bounds(forward: &Forward, inputs: &[Port]) -> Vec<Vec<usize>> {
    let mut bounds = vec![Vec::new(); inputs.len()];
    let mut steps = MOST_STEPS;
    for &(indexes, len) in &forward.notes.lookups {
        for at in 0..forward.tape.len(indexes) {
            let Some((input, at)) = origin(&forward.tape, indexes, at, &mut steps) else { break };
            let width = inputs[input].row_len();
            if width > MOST_STEPS {
                break;
            }
            bounds[input].resize(width, usize::MAX);
            bounds[input][at % width] = len.min(bounds[input][at % width]);
        }
    }
    bounds
}

/// The input, and the place in it, of which value `at` of `x` is a copy.
fn origin(tape: &Tape, mut x: Id, mut at: usize, steps: &mut usize) -> Option<(usize, usize)> {
    loop {
        *steps = steps.checked_sub(1)?;
        let Node { op, args, shape, .. } = &tape.nodes[x.0];
        if let Op::Feed(input) = *op {
            return Some((input, at));
        }
        x = *args.first()?;
        let from = &tape.nodes[x.0].shape;
        let stride = |axis: usize| from[axis + 1..].iter().product::<usize>();
        let mut rest = std::mem::take(&mut at);
        if let Op::Reshape = op {
            at = rest;
            continue;
        }
        for (axis, &len) in shape.iter().enumerate().rev() {
            let index = rest % len;
            rest /= len;
            at += match *op {
                Op::Permute(ref order) => index * stride(order[axis]),
                Op::Slice { axis: cut, start } if cut == axis => (start + index) * stride(axis),
                Op::Slice { .. } | Op::Broadcast => index % from[axis] * stride(axis),
                _ => return None,
            };
        }
    }
}
