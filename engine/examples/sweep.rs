//! Covey's side of `npm run sweep`: trains the model at the given path as the JSON on standard
//! input says, and prints what happened as JSON.

use std::path::{Path, PathBuf};

use covey_engine::{Backend, Dataset, Error, FitOptions, Graph, Loss, Model, StateValues, Values};
use serde::Deserialize;
use serde_json::{Map, Value, json};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Job {
    /// In the order of the model's inputs.
    inputs: Vec<Vec<f32>>,
    labels: Option<Vec<f32>>,
    /// `None` where the first output is the loss.
    loss: Option<String>,
    learning_rate: f32,
    batch_size: usize,
    trainable: Vec<String>,
    /// How many times to take the first step, each time with another seed.
    trials: u64,
    /// How many values of the prediction to give after each trial.
    watched: usize,
}

fn state(graph: &Graph, weights: &[f32]) -> Result<Map<String, Value>, Error> {
    let floats = graph.state(weights)?.into_iter().filter_map(|tensor| match tensor.values {
        StateValues::F32(values) => Some((tensor.name, json!(values))),
        _ => None,
    });
    Ok(floats.collect())
}

async fn run(path: &Path, file: &[u8], job: Job) -> Result<Value, Error> {
    let mut beside =
        |name: &str| std::fs::read(path.with_file_name(name)).map_err(|e| e.to_string());
    let read = Graph::from_onnx_with(file, &mut beside)?.train_only(&job.trainable)?;
    // What a client trains on has been stored and read back.
    let (graph, initial) = (Graph::from_bytes(&read.to_bytes())?, read.initial_weights());
    let names = graph.inputs().iter().map(|port| port.name.clone());
    let data = Dataset {
        inputs: names.zip(job.inputs.into_iter().map(Values::F32)).collect(),
        labels: job.labels.map(Values::F32),
        weights: None,
    };
    let options = FitOptions {
        loss: match job.loss {
            Some(name) => name.parse()?,
            None => Loss::Output(graph.outputs()[0].name.clone()),
        },
        learning_rate: job.learning_rate,
        batch_size: job.batch_size,
        shuffle: false,
        ..FitOptions::default()
    };

    graph.check_training(&options)?;
    let mut model = Model::new(graph.clone(), Backend::Cpu).await?;
    model.set_weights(initial)?;
    let output = model.predict(&data.inputs, None).await?;
    let mut trials = Vec::new();
    for seed in 0..job.trials {
        let one_step = FitOptions { seed, max_steps: Some(1), ..options.clone() };
        let mut trial = vec![model.fit(&data, &one_step)?.finish().await?.loss];
        trial.extend(model.predict(&data.inputs, None).await?.into_iter().take(job.watched));
        trials.push(trial);
        model.set_weights(initial)?;
    }
    let loss = model.fit(&data, &options)?.finish().await?.loss;
    Ok(json!({
        "warnings": read.warnings(),
        "output": output,
        "trials": trials,
        "loss": loss,
        "trained": model.predict(&data.inputs, None).await?,
        "before": state(&graph, initial)?,
        "after": state(&graph, &model.weights().await?)?,
    }))
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = PathBuf::from(std::env::args().nth(1).ok_or("usage: sweep MODEL.onnx < JOB.json")?);
    let job = serde_json::from_reader(std::io::stdin().lock())?;
    let outcome = pollster::block_on(run(&path, &std::fs::read(&path)?, job));
    println!("{}", outcome.unwrap_or_else(|error| json!({ "refused": error.to_string() })));
    Ok(())
}
