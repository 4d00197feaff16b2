//! Gives a stored graph fresh weights, so that the benchmark has a large model without PyTorch.

use anyhow::{Result, bail};
use covey_engine::Graph;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

fn main() -> Result<()> {
    let paths: Vec<String> = std::env::args().skip(1).collect();
    let [from, to] = &paths[..] else { bail!("usage: fill_weights GRAPH MODEL.onnx") };
    let graph = Graph::from_bytes(&std::fs::read(from)?)?;
    let (mut rng, mut weights) = (StdRng::seed_from_u64(0), Vec::new());
    for parameter in graph.parameters() {
        // As PyTorch does for a layer's weights. Biases are zero.
        let fan_in: usize = parameter.shape.iter().skip(1).product();
        let bound = if fan_in > 1 { (fan_in as f32).sqrt().recip() } else { 0.0 };
        weights.extend(parameter.range.clone().map(|_| rng.random_range(-bound..=bound)));
    }
    Ok(std::fs::write(to, graph.to_onnx(&weights)?)?)
}
