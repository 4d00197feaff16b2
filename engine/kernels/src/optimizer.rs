//! The kernels of the optimizers that keep moments or shrink the weights.

use crate::func::pick;
use crate::{ADAM_EPSILON, ADAM_RATES, Rule, Setting};

/// The moments of a weight with no gradient decay for ever. They stop short of being subnormal,
/// which many processors compute a hundred times slower.
#[inline(always)]
fn flush(moment: f32) -> f32 {
    pick(moment.abs() < 1e-30, 0.0, moment)
}

pub fn moments(rule: Rule, gradient: &[f32], weights: &[f32], settings: &[f32], out: &mut [f32]) {
    let [clip, decay, momentum] =
        [Setting::Clip, Setting::Decay, Setting::Momentum].map(|which| settings[which as usize]);
    let (means, squares) = out.split_at_mut(gradient.len());
    let inputs = means.iter_mut().zip(gradient.iter().zip(weights));
    if rule == Rule::Momentum {
        return inputs
            .for_each(|(sum, (g, w))| *sum = flush(momentum * *sum + clip * g + decay * w));
    }
    for ((mean, (g, w)), square) in inputs.zip(squares) {
        let g = clip * g + decay * w;
        *mean = flush(*mean + ADAM_RATES[0] * (g - *mean));
        *square = flush(*square + ADAM_RATES[1] * (g * g - *square));
    }
}

pub fn descend(rule: Rule, moments: &[f32], settings: &[f32], weights: &mut [f32]) {
    let [rate, shrink, first, second] =
        [Setting::Rate, Setting::Shrink, Setting::FirstCorrection, Setting::SecondCorrection]
            .map(|which| settings[which as usize]);
    match rule {
        Rule::Shrink => weights.iter_mut().for_each(|weight| *weight *= shrink),
        Rule::Momentum => weights.iter_mut().zip(moments).for_each(|(w, sum)| *w += rate * sum),
        Rule::Adam => {
            let (means, squares) = moments.split_at(weights.len());
            let (rate, correction) = (rate / first, 1.0 / second.sqrt());
            for ((weight, mean), square) in weights.iter_mut().zip(means).zip(squares) {
                *weight =
                    *weight * shrink + rate * mean / (square.sqrt() * correction + ADAM_EPSILON);
            }
        }
    }
}
