//! Moves the model by a round's mean update: FedAvg (McMahan et al. 2017), with momentum (Hsu et
//! al. 2019), or by an adaptive rule of Reddi et al. (2021, algorithm 2).

use std::ops::Range;

use covey_shared::encoding::Aggregate;
use covey_shared::task::{Server, ServerOptimizer};
use covey_shared::weights;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum StepError {
    #[error("every update was beyond the encoding's range, which is wider now")]
    Saturated,
    #[error("the cohort's total weight is zero")]
    NoWeight,
    #[error("the mean update would make the model infinite")]
    NotFinite,
}

pub struct Step {
    pub weights: Vec<f32>,
    /// For the next step, if the optimizer has any: a byte that names it, and then each weight's
    /// moments as little-endian `f32`s.
    pub state: Option<Vec<u8>>,
}

/// Without a `state`, or with that of another optimizer, this starts afresh. The `statistics`,
/// such as BatchNorm's running means, are averaged whatever the optimizer.
pub fn step(
    server: &Server,
    old: &[f32],
    state: Option<&[u8]>,
    aggregate: &Aggregate,
    statistics: &[Range<usize>],
) -> Result<Step, StepError> {
    if aggregate.weight <= 0.0 {
        return Err(if aggregate.saturated_clients > 0 {
            StepError::Saturated
        } else {
            StepError::NoWeight
        });
    }
    let (tag, fresh) = first_moments(server);
    let each = fresh.len();
    let mut moments = match state.and_then(<[u8]>::split_first) {
        Some((&own, bytes)) if own == tag && bytes.len() == 4 * each * old.len() => {
            weights::from_bytes(bytes)
        }
        _ => fresh.repeat(old.len()),
    };

    // FedNova: each client has divided its update by its steps, and this is their mean.
    let steps = aggregate.steps.map_or(1.0, |steps| steps / aggregate.weight);
    let mean = |i: usize| aggregate.sum[i] / aggregate.weight;
    let moved = |i: usize, change: f64| (f64::from(old[i]) + change) as f32;
    let mut next: Vec<f32> = (0..old.len())
        .map(|i| moved(i, change(server, steps * mean(i), &mut moments[i * each..][..each])))
        .collect();
    for i in statistics.iter().cloned().flatten() {
        next[i] = moved(i, mean(i));
        moments[i * each..][..each].copy_from_slice(&fresh);
    }

    if !next.iter().chain(&moments).all(|value| value.is_finite()) {
        return Err(StepError::NotFinite);
    }
    let state = (each > 0).then(|| [&[tag][..], &weights::to_bytes(&moments)].concat());
    Ok(Step { weights: next, state })
}

/// The byte that names the optimizer in a stored state, and the moments that a weight starts with.
fn first_moments(server: &Server) -> (u8, Vec<f32>) {
    let adaptive = vec![0.0, (server.tau * server.tau) as f32];
    match server.optimizer {
        ServerOptimizer::FedAvg => (0, Vec::new()),
        ServerOptimizer::Momentum => (1, vec![0.0]),
        ServerOptimizer::Adam => (2, adaptive),
        ServerOptimizer::Yogi => (3, adaptive),
        ServerOptimizer::Adagrad => (4, adaptive),
    }
}

/// What one weight gains from this update. Its moments move on.
fn change(server: &Server, update: f64, moments: &mut [f32]) -> f64 {
    let &Server { optimizer, learning_rate, momentum, beta2, tau, .. } = server;
    let direction = match moments {
        [] => update,
        [velocity] => keep(velocity, momentum * f64::from(*velocity) + update),
        [first, second, ..] => {
            let (former, square) = (f64::from(*second), update * update);
            let gain = match optimizer {
                ServerOptimizer::Adam => (1.0 - beta2) * (square - former),
                ServerOptimizer::Yogi => (1.0 - beta2) * square.copysign(square - former),
                _ => square,
            };
            let first = keep(first, momentum * f64::from(*first) + (1.0 - momentum) * update);
            first / (keep(second, former + gain).sqrt() + tau)
        }
    };
    learning_rate * direction
}

fn keep(moment: &mut f32, value: f64) -> f64 {
    *moment = value as f32;
    value
}
