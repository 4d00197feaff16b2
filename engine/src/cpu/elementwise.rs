//! Elementwise functions and reductions over strided tensors, in loops that the compiler vectorizes.

use crate::ir::{Func, Reduction};
use crate::limits;
use crate::plan::Axis;

/// How many values of a strided or broadcast argument are gathered at a time.
const BLOCK: usize = 256;

/// Calls `visit` with the offsets at which each run of the innermost axis starts.
fn for_each_run(axes: &[Axis], mut visit: impl FnMut(Axis, [usize; 2])) {
    let (&inner, outer) = axes.split_last().expect("a kernel has at least one axis");
    let mut counters = [0; limits::RANK];
    let mut offsets = [0; 2];
    'runs: loop {
        visit(inner, offsets);
        for (counter, axis) in counters.iter_mut().zip(outer.iter().rev()) {
            if *counter + 1 < axis.len {
                *counter += 1;
                offsets = [0, 1].map(|side| offsets[side] + axis.strides[side]);
                continue 'runs;
            }
            offsets = [0, 1].map(|side| offsets[side] - *counter * axis.strides[side]);
            *counter = 0;
        }
        return;
    }
}

/// Values `stride` apart as a slice, gathered into `spare` if they are not one already.
fn contiguous<'a>(values: &'a [f32], stride: usize, spare: &'a mut [f32]) -> &'a [f32] {
    match stride {
        1 => return &values[..spare.len()],
        0 => spare.fill(values[0]),
        _ => spare.iter_mut().enumerate().for_each(|(at, to)| *to = values[at * stride]),
    }
    spare
}

pub fn map(func: Func, axes: &[Axis], a: &[f32], b: &[f32], out: &mut [f32]) {
    let (mut spare_a, mut spare_b) = ([0.0; BLOCK], [0.0; BLOCK]);
    let mut written = 0;
    for_each_run(axes, |Axis { len, strides }, offsets| {
        for start in (0..len).step_by(BLOCK) {
            let count = BLOCK.min(len - start);
            let a = &a[offsets[0] + start * strides[0]..];
            let b = &b[offsets[1] + start * strides[1]..];
            let a = contiguous(a, strides[0], &mut spare_a[..count]);
            let b = contiguous(b, strides[1], &mut spare_b[..count]);
            apply(func, a, b, &mut out[written..written + count]);
            written += count;
        }
    });
}

fn apply(func: Func, a: &[f32], b: &[f32], out: &mut [f32]) {
    #[inline(always)]
    fn each(func: Func, a: &[f32], b: &[f32], out: &mut [f32]) {
        for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
            *out = func.apply(a, b);
        }
    }
    // Naming a function gives it a loop of its own. For the rest, the call outweighs the branch.
    macro_rules! specialize {
        ($($name:ident)*) => {
            match func {
                $(Func::$name => each(Func::$name, a, b, out),)*
                _ => each(func, a, b, out),
            }
        };
    }
    specialize!(Copy Neg Abs Relu Sqrt Add Sub Mul Div Gate);
}

/// With a `scale`, adds the scaled sums to what `out` holds.
pub fn reduce(reduction: Reduction, axes: &[Axis], a: &[f32], scale: Option<f32>, out: &mut [f32]) {
    let kept = axes.iter().filter(|axis| axis.strides[1] != 0);
    let out = &mut out[..kept.map(|axis| axis.len).product()];
    if scale.is_none() {
        out.fill(if reduction == Reduction::Sum { 0.0 } else { f32::NEG_INFINITY });
    }
    let scale = scale.unwrap_or(1.0);
    let mut spare = [0.0; BLOCK];
    for_each_run(axes, |Axis { len, strides }, offsets| {
        for start in (0..len).step_by(BLOCK) {
            let a = &a[offsets[0] + start * strides[0]..];
            let a = contiguous(a, strides[0], &mut spare[..BLOCK.min(len - start)]);
            let out = &mut out[offsets[1] + start * strides[1]..];
            match (reduction, strides[1]) {
                (Reduction::Sum, 0) => out[0] += scale * sum(a),
                (Reduction::Sum, 1) => out.iter_mut().zip(a).for_each(|(to, a)| *to += scale * a),
                (Reduction::Sum, stride) => {
                    a.iter().enumerate().for_each(|(at, a)| out[at * stride] += scale * a);
                }
                (Reduction::Max, stride) => {
                    for (at, &a) in a.iter().enumerate() {
                        if a > out[at * stride] || a.is_nan() {
                            out[at * stride] = a;
                        }
                    }
                }
            }
        }
    });
}

/// Eight running sums, because the compiler may not reorder one into vectors.
fn sum(values: &[f32]) -> f32 {
    let (chunks, rest) = values.as_chunks::<8>();
    let mut sums = [0.0; 8];
    for chunk in chunks {
        sums.iter_mut().zip(chunk).for_each(|(sum, value)| *sum += value);
    }
    sums.iter().chain(rest).sum()
}
