//! Covey's side of `tests/bench/gpu.py`: trains the model in the given folder as its `job.json`
//! says, and prints the times as JSON.

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use covey_engine::{Backend, Dataset, FitOptions, Graph, Model, Values};
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize)]
struct Job {
    batch_size: usize,
    learning_rate: f32,
    trainable: Vec<String>,
    /// About how long each timed fit lasts.
    seconds: f64,
    fits: usize,
}

fn floats(path: &Path) -> std::io::Result<Values> {
    let bytes = fs::read(path)?;
    Ok(Values::F32(bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect()))
}

async fn run(folder: &Path, backend: Backend) -> Result<Value, Box<dyn Error>> {
    let job: Job = serde_json::from_slice(&fs::read(folder.join("job.json"))?)?;
    let graph = Graph::from_onnx(&fs::read(folder.join("model.onnx"))?)?;
    let graph = graph.train_only(&job.trainable)?;
    let data = Dataset {
        inputs: vec![(graph.inputs()[0].name.clone(), floats(&folder.join("x"))?)],
        labels: Some(floats(&folder.join("y"))?),
        weights: None,
    };
    let mut options = FitOptions {
        learning_rate: job.learning_rate,
        batch_size: job.batch_size,
        shuffle: false,
        ..FitOptions::default()
    };

    let mut model = Model::new(graph, backend).await?;
    let mut fit = async |options: &FitOptions| {
        let start = Instant::now();
        let report = model.fit(&data, options)?.finish().await?;
        Ok::<_, covey_engine::Error>((report, start.elapsed().as_secs_f64()))
    };
    let (first, cold) = fit(&options).await?;
    let (_, warm) = fit(&options).await?;
    options.epochs = (job.seconds / warm).ceil() as u32;
    let mut steps = Vec::new();
    for _ in 0..job.fits {
        let (report, seconds) = fit(&options).await?;
        steps.push(seconds / report.steps as f64);
    }
    if backend == Backend::WebGpu {
        model.check_fit(&data, &options).await?;
    }
    Ok(json!({ "loss": first.loss, "first_fit": cold, "steps": steps }))
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut words = std::env::args().skip(1);
    let folder = PathBuf::from(words.next().ok_or("usage: speed FOLDER [cpu]")?);
    let backend = if words.next().is_some() { Backend::Cpu } else { Backend::WebGpu };
    println!("{}", pollster::block_on(run(&folder, backend))?);
    Ok(())
}
