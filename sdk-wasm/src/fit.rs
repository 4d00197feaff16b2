//! Drives the engine in short slices, so that progress, heartbeats and a stop get their turn.

use std::time::Duration;

use covey_engine::{Dataset, Element, FitOptions, FitReport, Graph, Model, Values};
use covey_shared::encoding::ContributionError;
use covey_shared::wire::Plan;
use web_time::Instant;

use crate::progress::{backend_name, report};
use crate::{Error, Progress};

const SLICE: Duration = Duration::from_millis(80);

/// The engine's options for a plan. `seed` orders the examples.
pub fn fit_options(plan: &Plan, seed: u64) -> Result<FitOptions, covey_engine::Error> {
    Ok(FitOptions {
        loss: plan.loss.parse()?,
        optimizer: plan.optimizer.parse()?,
        learning_rate: plan.learning_rate,
        epochs: plan.epochs,
        batch_size: plan.batch_size as usize,
        shuffle: plan.shuffle,
        max_steps: plan.max_steps.map(u64::from),
        seed,
    })
}

/// Gives an unnamed input the name of the graph's only one, and integers the type that it wants.
pub(crate) fn bind_inputs(graph: &Graph, inputs: &mut [(String, Values)]) -> Result<(), Error> {
    for (name, values) in inputs {
        if name.is_empty() {
            let [only] = graph.inputs() else {
                let names: Vec<&str> =
                    graph.inputs().iter().map(|port| port.name.as_str()).collect();
                let message =
                    format!("`x` must be an object with the model's inputs: {}", names.join(", "));
                return Err(covey_engine::Error::InvalidData(message).into());
            };
            name.clone_from(&only.name);
        }
        let is_float = graph
            .inputs()
            .iter()
            .any(|port| port.name == *name && matches!(port.element, Element::F32));
        if let (true, Values::I32(integers)) = (is_float, &values) {
            *values = Values::F32(integers.iter().map(|&value| value as f32).collect());
        }
    }
    Ok(())
}

pub(crate) async fn fit(
    model: &mut Model,
    data: &Dataset,
    options: &FitOptions,
    on_progress: &mut impl FnMut(Progress),
) -> Result<FitReport, Error> {
    let backend = backend_name(model.backend());
    let mut run = model.fit(data, options)?;
    let (mut step, steps, mut slice) = (0, run.total_steps(), 1u64);
    report(on_progress, Progress::Training { step, steps, backend }).await;
    let mut reported = Instant::now();
    while step < steps {
        let began = Instant::now();
        step = run.advance(slice).await?;
        let growth = SLICE.as_secs_f64() / began.elapsed().as_secs_f64().max(1e-6);
        slice = ((slice as f64 * growth.min(8.0)) as u64).max(1);
        if step == steps || reported.elapsed() >= SLICE / 2 {
            report(on_progress, Progress::Training { step, steps, backend }).await;
            reported = Instant::now();
        }
    }
    let result = run.finish().await?;
    if result.loss.is_finite() { Ok(result) } else { Err(ContributionError::NotFinite.into()) }
}
