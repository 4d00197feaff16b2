//! The sliding-window kernels.

use std::ops::Range;

use crate::SlidingWindow;

/// Where one tap of the window lands along one axis.
struct Reach {
    /// The output positions at which the tap is inside the input.
    outputs: Range<usize>,
    /// Where in the input it is at the first of them.
    first: usize,
}

fn reach(window: &SlidingWindow, axis: usize, tap: usize) -> Reach {
    let (shift, stride, pad) = (tap * window.dilation[axis], window.stride[axis], window.pad[axis]);
    let before = |edge: usize| edge.saturating_sub(shift).div_ceil(stride).min(window.output[axis]);
    let outputs = before(pad)..before(pad + window.input[axis]);
    Reach { first: (outputs.start * stride + shift).saturating_sub(pad), outputs }
}

/// One tap's view of one plane: a rectangle of the output, and where it starts in the input.
struct Patch {
    rows: Range<usize>,
    columns: Range<usize>,
    source: usize,
}

impl Patch {
    fn new(window: &SlidingWindow, tap: usize) -> Self {
        let (y, x) =
            (reach(window, 0, tap / window.kernel[1]), reach(window, 1, tap % window.kernel[1]));
        let rows = if x.outputs.is_empty() { 0..0 } else { y.outputs };
        let source = if rows.is_empty() { 0 } else { y.first * window.input[1] + x.first };
        Self { rows, columns: x.outputs, source }
    }

    /// For each row, its range in the output plane and its start in the input plane.
    fn lines(&self, window: &SlidingWindow) -> impl Iterator<Item = (Range<usize>, usize)> {
        self.rows.clone().enumerate().map(|(index, row)| {
            let start = row * window.output[1];
            let source = self.source + index * window.stride[0] * window.input[1];
            (start + self.columns.start..start + self.columns.end, source)
        })
    }
}

fn areas(window: &SlidingWindow) -> [usize; 3] {
    [window.input, window.output, window.kernel].map(|[height, width]| height * width)
}

pub fn unfold(window: &SlidingWindow, input: &[f32], out: &mut [f32]) {
    let [plane, area, taps] = areas(window);
    let (images, width) = (window.images, window.output[1]);
    let is_shift = window.stride == [1, 1] && window.input == window.output;
    for tap in 0..taps {
        let patch = Patch::new(window, tap);
        for channel in 0..window.channels {
            let from = &input[channel * images * plane..][..images * plane];
            let to = &mut out[(channel * taps + tap) * images * area..][..images * area];
            if is_shift && !patch.rows.is_empty() {
                // Rows are short, and in wasm each copy is a call into the runtime. So shift all
                // the images at once, and then clear what wrapped around their edges.
                let start = patch.rows.start * width + patch.columns.start;
                let len = to.len() - start.max(patch.source);
                to[start..start + len].copy_from_slice(&from[patch.source..][..len]);
                for column in (0..patch.columns.start).chain(patch.columns.end..width) {
                    to[column..].iter_mut().step_by(width).for_each(|value| *value = 0.0);
                }
                for image in to.chunks_mut(area) {
                    image[..patch.rows.start * width].fill(0.0);
                    image[patch.rows.end * width..].fill(0.0);
                }
                continue;
            }
            to.fill(0.0);
            for (to, from) in to.chunks_mut(area).zip(from.chunks(plane)) {
                for (line, source) in patch.lines(window) {
                    let from = &from[source..];
                    for (at, to) in to[line].iter_mut().enumerate() {
                        *to = from[at * window.stride[1]];
                    }
                }
            }
        }
    }
}

pub fn fold(window: &SlidingWindow, patches: &[f32], out: &mut [f32]) {
    let [plane, area, taps] = areas(window);
    let images = window.images;
    for (channel, to) in out.chunks_mut(images * plane).take(window.channels).enumerate() {
        to.fill(0.0);
        for tap in 0..taps {
            let patch = Patch::new(window, tap);
            let from = &patches[(channel * taps + tap) * images * area..][..images * area];
            for (to, from) in to.chunks_mut(plane).zip(from.chunks(area)) {
                for (line, source) in patch.lines(window) {
                    let (to, from) = (&mut to[source..], &from[line]);
                    match window.stride[1] {
                        1 => to.iter_mut().zip(from).for_each(|(to, from)| *to += from),
                        step => from.iter().enumerate().for_each(|(at, v)| to[at * step] += v),
                    }
                }
            }
        }
    }
}

/// As in PyTorch, the first of equal maxima wins, and NaN beats everything. A window with
/// nothing above minus infinity has position -1.
pub fn max_pool(window: &SlidingWindow, input: &[f32], out: &mut [f32]) {
    let [plane, area, taps] = areas(window);
    let len = window.channels * window.images * area;
    let (maxima, positions) = out[..2 * len].split_at_mut(len);
    maxima.fill(f32::NEG_INFINITY);
    positions.fill(-1.0);
    for tap in 0..taps {
        let patch = Patch::new(window, tap);
        let planes = maxima.chunks_mut(area).zip(positions.chunks_mut(area));
        for ((maxima, positions), from) in planes.zip(input.chunks(plane)) {
            for (line, source) in patch.lines(window) {
                let (maxima, positions) = (&mut maxima[line.clone()], &mut positions[line]);
                match window.stride[1] {
                    2 => raise(maxima, positions, from, source, 2),
                    step => raise(maxima, positions, from, source, step),
                }
            }
        }
    }
}

/// Written without a branch on the values, which no predictor could learn.
#[inline(always)]
fn raise(maxima: &mut [f32], positions: &mut [f32], from: &[f32], source: usize, step: usize) {
    for (index, (best, position)) in maxima.iter_mut().zip(positions).enumerate() {
        let at = source + index * step;
        let value = from[at];
        let mask = u32::from((value > *best) | value.is_nan()).wrapping_neg();
        let pick =
            |new: f32, old: f32| f32::from_bits(new.to_bits() & mask | old.to_bits() & !mask);
        (*best, *position) = (pick(value, *best), pick(at as i32 as f32, *position));
    }
}

pub fn unpool(window: &SlidingWindow, gradient: &[f32], positions: &[f32], out: &mut [f32]) {
    let [plane, area, _] = areas(window);
    let out = &mut out[..window.channels * window.images * plane];
    out.fill(0.0);
    let from = gradient.chunks(area).zip(positions.chunks(area));
    for (to, (gradient, positions)) in out.chunks_mut(plane).zip(from) {
        for (value, &position) in gradient.iter().zip(positions) {
            if let Some(to) = to.get_mut(position as i32 as usize) {
                *to += value;
            }
        }
    }
}
