//! Moves one row by the round's mean update, whose negative is taken as its gradient. The rules are
//! PyTorch's `SGD`, `Adagrad`, `Adam` and `SparseAdam`, and FTRL-Proximal (McMahan et al. 2013).

use covey_shared::task::{RowOptimizer, TableSettings};

/// How many numbers the optimizer keeps for each value of a row. They all start at zero.
pub fn slots(optimizer: RowOptimizer) -> usize {
    match optimizer {
        RowOptimizer::Sgd => 0,
        RowOptimizer::Momentum | RowOptimizer::Adagrad => 1,
        RowOptimizer::Adam | RowOptimizer::LazyAdam | RowOptimizer::Ftrl => 2,
    }
}

/// Whether a row that no client touched moves on, by its momentum.
pub fn coasts(optimizer: RowOptimizer) -> bool {
    matches!(optimizer, RowOptimizer::Momentum | RowOptimizer::Adam)
}

/// The linear slot from which FTRL works out this value, given the root of its other slot.
fn ftrl_linear(settings: &TableSettings, value: f64, root: f64) -> f64 {
    let &TableSettings { beta, l1, l2, .. } = settings;
    -value * ((beta + root) / settings.rate() + l2) - l1.copysign(value)
}

/// Fits the slots to an imported value, so that the next step starts from it.
pub fn import(settings: &TableSettings, value: f32, slots: &mut [f32]) {
    if let (RowOptimizer::Ftrl, [squares, linear]) = (settings.optimizer, slots) {
        let root = f64::from(*squares).sqrt();
        *linear = if value == 0.0 { 0.0 } else { ftrl_linear(settings, value.into(), root) as f32 };
    }
}

/// The next value. `step` counts the table's steps under this optimizer, from 1.
pub fn next(
    settings: &TableSettings,
    step: u32,
    value: f32,
    gradient: f64,
    slots: &mut [f32],
) -> f32 {
    let &TableSettings { optimizer, momentum, beta2, epsilon, beta, l1, l2, .. } = settings;
    let (rate, value, square) = (settings.rate(), f64::from(value), gradient * gradient);
    let mut keep = |slot: usize, change: &dyn Fn(f64) -> f64| {
        let new = change(slots[slot].into());
        slots[slot] = new as f32;
        new
    };
    let new = match optimizer {
        RowOptimizer::Sgd => value - rate * gradient,
        RowOptimizer::Momentum => {
            value - rate * keep(0, &|velocity| momentum * velocity + gradient)
        }
        RowOptimizer::Adagrad => {
            value - rate * gradient / (keep(0, &|sum| sum + square).sqrt() + epsilon)
        }
        RowOptimizer::Adam | RowOptimizer::LazyAdam => {
            let first = keep(0, &|first| momentum * first + (1.0 - momentum) * gradient);
            let second = keep(1, &|second| beta2 * second + (1.0 - beta2) * square);
            let unbiased = |decay: f64| 1.0 - decay.powf(step.into());
            let root = unbiased(beta2).sqrt();
            // `Adam` adds epsilon after it corrects the bias, and `SparseAdam` before.
            let floor = if optimizer == RowOptimizer::Adam { epsilon * root } else { epsilon };
            value - rate * root / unbiased(momentum) * first / (second.sqrt() + floor)
        }
        RowOptimizer::Ftrl => {
            let before = keep(0, &|sum| sum).sqrt();
            let root = keep(0, &|sum| sum + square).sqrt();
            // New settings would give a trained row another value from its slots. The value stays.
            let of_value = |linear: f64| match value {
                _ if before == 0.0 => linear,
                0.0 => linear.clamp(-l1, l1),
                _ => ftrl_linear(settings, value, before),
            };
            let linear =
                keep(1, &|linear| of_value(linear) + gradient - (root - before) / rate * value);
            match linear.abs() - l1 {
                // No gradient has reached it yet, and the formula would be 0 ⁄ 0.
                _ if root == 0.0 => value,
                excess if excess > 0.0 => -excess.copysign(linear) / ((beta + root) / rate + l2),
                _ => 0.0,
            }
        }
    };
    new as f32
}
