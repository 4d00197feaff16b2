//! What a client's training changed in the shared parameters, which is all that may leave it.

use std::ops::Range;

use covey_engine::{FitOptions, Graph, Optimizer};

use crate::local;

pub(super) struct Update {
    pub values: Vec<f32>,
    /// Where the running statistics lie among them.
    pub statistics: Vec<Range<usize>>,
}

impl Update {
    /// `old` and `new` are laid out as the graph's weights. What was trained is divided by `divisor`.
    pub fn between(graph: &Graph, old: &[f32], new: &[f32], divisor: f32) -> Self {
        let (mut values, mut statistics) = (local::part(graph, new, false), Vec::new());
        let mut end = 0;
        for each in graph.parameters().iter().filter(|each| !each.local && !each.table) {
            let place = end..end + each.range.len();
            end = place.end;
            let divisor = if each.statistic { 1.0 } else { divisor };
            for (value, old) in values[place.clone()].iter_mut().zip(&old[each.range.clone()]) {
                *value = (*value - old) / divisor;
            }
            statistics.extend(each.statistic.then_some(place));
        }
        Self { values, statistics }
    }
}

/// FedNova's ‖a‖₁ (Wang et al. 2020): how far these steps would carry a weight whose gradient is
/// always the same, counted in plain steps. Momentum lengthens that, and a proximal term shortens it.
pub(super) fn effective_steps(options: &FitOptions, steps: u64) -> f32 {
    let momentum = match options.optimizer {
        Optimizer::Sgd => 0.0,
        Optimizer::Momentum => f64::from(options.momentum),
        Optimizer::Adam | Optimizer::AdamW => return steps as f32,
    };
    let pull = f64::from(options.learning_rate * options.proximal);
    let (mut velocity, mut distance) = (0.0, 0.0);
    for _ in 0..steps {
        velocity = momentum * velocity + 1.0 - pull * distance;
        distance += velocity;
    }
    distance as f32
}
