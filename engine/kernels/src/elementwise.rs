//! Elementwise functions and reductions over strided tensors, in loops that the compiler vectorizes.

use crate::{Axis, Func, RANK, Reduction};

/// How many values of a strided or broadcast argument are gathered at a time.
const BLOCK: usize = 256;

/// Calls `visit` with the offsets at which each run of the innermost axis starts.
fn for_each_run(axes: &[Axis], mut visit: impl FnMut(Axis, [usize; 2])) {
    let (&inner, outer) = axes.split_last().expect("a kernel has at least one axis");
    let mut counters = [0; RANK];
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
#[inline(always)]
fn contiguous<'a>(values: &'a [f32], stride: usize, spare: &'a mut [f32]) -> &'a [f32] {
    match stride {
        1 => return &values[..spare.len()],
        0 => spare.fill(values[0]),
        _ => spare.iter_mut().enumerate().for_each(|(at, to)| *to = values[at * stride]),
    }
    spare
}

/// One argument of a map, which remembers the number that it last spread over its block.
struct Operand<'a> {
    values: &'a [f32],
    spare: [f32; BLOCK],
    spread: Option<usize>,
}

impl Operand<'_> {
    /// A run's first block is its longest, so later ones find the number already there.
    #[inline(always)]
    fn block(&mut self, start: usize, stride: usize, count: usize) -> &[f32] {
        if stride == 0 && self.spread.replace(start) == Some(start) {
            return &self.spare[..count];
        }
        contiguous(&self.values[start..], stride, &mut self.spare[..count])
    }
}

#[inline(never)]
pub fn map(func: Func, axes: &[Axis], a: &[f32], b: &[f32], out: &mut [f32]) {
    let mut a = Operand { values: a, spare: [0.0; BLOCK], spread: None };
    let mut b = Operand { values: b, spare: [0.0; BLOCK], spread: None };
    let mut written = 0;
    for_each_run(axes, |Axis { len, strides }, offsets| {
        for start in (0..len).step_by(BLOCK) {
            let count = BLOCK.min(len - start);
            let a = a.block(offsets[0] + start * strides[0], strides[0], count);
            let b = b.block(offsets[1] + start * strides[1], strides[1], count);
            apply(func, a, b, &mut out[written..written + count]);
            written += count;
        }
    });
}

pub fn copy(axes: &[Axis], a: &[f32], out: &mut [f32]) {
    for_each_run(axes, |Axis { len, strides }, offsets| {
        let (from, to) = (&a[offsets[0]..], &mut out[offsets[1]..]);
        match strides {
            [1, 1] => copy_run(&from[..len], &mut to[..len]),
            _ => (0..len).for_each(|at| to[at * strides[1]] = from[at * strides[0]]),
        }
    });
}

/// In wasm `copy_from_slice` calls into the runtime, which costs more than a short run does.
/// Adding 0 changes no number, and keeps the compiler from making that call of this loop.
#[inline(always)]
pub fn copy_run(from: &[f32], to: &mut [f32]) {
    to.iter_mut().zip(from).for_each(|(to, from)| *to = from + 0.0);
}

/// Chris Wellons's `lowbias32` hash. `noise.wgsl` draws the same numbers.
#[inline(always)]
fn mix(mut x: u32) -> u32 {
    x = (x ^ (x >> 16)).wrapping_mul(0x7feb_352d);
    x = (x ^ (x >> 15)).wrapping_mul(0x846c_a68b);
    x ^ (x >> 16)
}

pub fn noise(stream: u32, key: &[f32], out: &mut [f32]) {
    let key = key[..3].iter().fold(mix(stream), |key, &word| mix(key.wrapping_add(word as u32)));
    for (at, out) in out.iter_mut().enumerate() {
        *out = (mix(mix(at as u32) ^ key) >> 8) as i32 as f32 / (1 << 24) as f32;
    }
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
    if func == Func::Copy {
        return copy_run(a, out);
    }
    specialize!(
        Neg Abs Relu Sigmoid Tanh Exp Sqrt Erf Add Sub Mul Div Gate Unless Less Equal Max Min
        Gelu GeluSlope SigmoidSlope TanhSlope
    );
}

/// With a `scale`, adds the scaled sums to what `out` holds.
#[inline(never)]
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
#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    let (chunks, rest) = values.as_chunks::<8>();
    let mut sums = [0.0; 8];
    for chunk in chunks {
        sums.iter_mut().zip(chunk).for_each(|(sum, value)| *sum += value);
    }
    sums.iter().chain(rest).sum()
}
