//! Writes a model without its weights, as `examples/mnist/cnn.graph` is made:
//!
//! ```sh
//! cargo run --release -p covey-engine --example strip_weights cnn.onnx cnn.graph
//! ```

use covey_engine::Graph;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let paths: Vec<String> = std::env::args().skip(1).collect();
    let [from, to] = &paths[..] else {
        return Err("usage: strip_weights MODEL.onnx OUTPUT".into());
    };
    Ok(std::fs::write(to, Graph::from_onnx(&std::fs::read(from)?)?.to_bytes())?)
}
