//! What a client's training changed in the shared parameters, which is all that may leave it.

use covey_engine::{FitOptions, Graph, Optimizer, Parameter};
use covey_shared::weights::{Shape, Tensor};

fn shared(graph: &Graph) -> impl Iterator<Item = &Parameter> {
    graph.parameters().iter().filter(|each| !each.local && !each.table)
}

/// Where each shared parameter lies in an update.
pub fn shape(graph: &Graph) -> Shape {
    let mut end = 0;
    let tensor = |each: &Parameter| {
        end += each.range.len();
        Tensor { range: end - each.range.len()..end, statistic: each.statistic }
    };
    Shape(shared(graph).map(tensor).collect())
}

/// `old` and `new` are laid out as the graph's weights. What was trained is divided by `divisor`.
pub fn between(graph: &Graph, old: &[f32], new: &[f32], divisor: f32) -> Vec<f32> {
    let mut values = Vec::with_capacity(new.len());
    for each in shared(graph) {
        let divisor = if each.statistic { 1.0 } else { divisor };
        let pairs = new[each.range.clone()].iter().zip(&old[each.range.clone()]);
        values.extend(pairs.map(|(new, old)| (new - old) / divisor));
    }
    values
}

/// FedNova's ‖a‖₁ (Wang et al. 2020): how far these steps would carry a weight whose gradient is
/// always the same, counted in plain steps. Momentum lengthens that, and a proximal term shortens it.
pub fn effective_steps(options: &FitOptions, steps: u64) -> f32 {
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
