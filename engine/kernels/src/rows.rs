//! The kernels that work along rows: softmax, normalization and cross-entropy.

use crate::RowFunc;
use crate::elementwise::sum;
use crate::func::{exp, pick};

/// Smaller probabilities become 0. They cannot move a weight, and their products would be
/// subnormal, which many processors compute a hundred times slower.
const NEGLIGIBLE: f32 = 1e-24;
/// How many running values a loop keeps, because the compiler may not reorder one into vectors.
const LANES: usize = 8;

/// `a` has exactly the rows, of `len` values each.
pub fn apply(func: RowFunc, len: usize, [a, b, c]: [&[f32]; 3], out: &mut [f32]) {
    let (out, second) = out.split_at_mut(a.len());
    for (row, (a, out)) in a.chunks(len).zip(out.chunks_mut(len)).enumerate() {
        match func {
            RowFunc::Softmax | RowFunc::MaskedSoftmax => {
                let is_masked = |&logit: &f32| logit == f32::NEG_INFINITY;
                let (peak, _) = softmax(a, 1.0, out);
                if func == RowFunc::MaskedSoftmax && is_masked(&peak) && a.iter().all(is_masked) {
                    out.fill(0.0);
                }
            }
            RowFunc::SoftmaxGradient => softmax_gradient(a, &b[row * len..][..len], out),
            RowFunc::Normalize => second[row] = normalize(a, b[0], out),
            RowFunc::NormalizeGradient => {
                normalize_gradient(a, &b[row * len..][..len], c[row], out)
            }
        }
    }
}

/// Passes over NaN.
#[inline(always)]
fn peak(values: &[f32]) -> f32 {
    let larger = |best: f32, &value: &f32| pick(best < value, value, best);
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut peaks = [f32::NEG_INFINITY; LANES];
    for chunk in chunks {
        peaks.iter_mut().zip(chunk).for_each(|(peak, value)| *peak = larger(*peak, value));
    }
    rest.iter().fold(peaks.iter().fold(f32::NEG_INFINITY, larger), larger)
}

/// Writes the probabilities times `scale`. Gives the peak, and the sum of the powers below it.
fn softmax(logits: &[f32], scale: f32, out: &mut [f32]) -> (f32, f32) {
    let peak = peak(logits);
    for (out, logit) in out.iter_mut().zip(logits) {
        let power = exp(logit - peak);
        *out = pick(power < NEGLIGIBLE, 0.0, power);
    }
    let total = sum(out);
    let factor = scale / total;
    out.iter_mut().for_each(|out| *out *= factor);
    (peak, total)
}

/// A row that is all masked has a softmax of NaN, which a model may replace with zeros. Its
/// gradient is then 0, and must stay 0.
fn softmax_gradient(y: &[f32], g: &[f32], out: &mut [f32]) {
    for ((out, y), &g) in out.iter_mut().zip(y).zip(g) {
        *out = pick(g == 0.0, 0.0, y * g);
    }
    let mean = sum(out);
    for ((out, y), &g) in out.iter_mut().zip(y).zip(g) {
        *out = pick(g == mean, 0.0, y * (g - mean));
    }
}

/// Gives the factor by which the row was scaled.
fn normalize(x: &[f32], epsilon: f32, out: &mut [f32]) -> f32 {
    let len = x.len() as f32;
    let mean = sum(x) / len;
    out.iter_mut().zip(x).for_each(|(out, x)| *out = (x - mean) * (x - mean));
    let factor = 1.0 / (sum(out) / len + epsilon).sqrt();
    out.iter_mut().zip(x).for_each(|(out, x)| *out = (x - mean) * factor);
    factor
}

fn normalize_gradient(y: &[f32], g: &[f32], factor: f32, out: &mut [f32]) {
    let len = y.len() as f32;
    out.iter_mut().zip(y).zip(g).for_each(|((out, y), g)| *out = y * g);
    let (mean, along) = (sum(g) / len, sum(out) / len);
    for ((out, y), g) in out.iter_mut().zip(y).zip(g) {
        *out = (g - mean - y * along) * factor;
    }
}

/// Writes the gradient of the logits, and after it each row's loss and whether it was right.
pub fn cross_entropy(
    classes: usize,
    logits: &[f32],
    labels: &[f32],
    shares: &[f32],
    out: &mut [f32],
) {
    let (gradients, scores) = out.split_at_mut(labels.len() * classes);
    for (row, gradient) in gradients.chunks_mut(classes).enumerate() {
        let logits = &logits[row * classes..][..classes];
        let label = labels[row] as usize;
        let (peak, total) = softmax(logits, shares[row], gradient);
        gradient[label] -= shares[row];
        scores[2 * row] = total.ln() - (logits[label] - peak);
        scores[2 * row + 1] = f32::from(logits[label] == peak && !logits[..label].contains(&peak));
    }
}
