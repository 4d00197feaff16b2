//! The peak memory of training on the CPU, against the formula in the manual.

use covey_engine::{Backend, Dataset, FitOptions, Graph, Optimizer, Values};
use pollster::block_on;

use crate::support::{model, read};

#[test]
fn the_peak_follows_the_formula() {
    // The manual's figures for the values that a row takes.
    for (file, each_row) in [
        ("mnist/2nn.onnx", 1_600),
        ("mnist/cnn.graph", 420_000),
        ("transformer/transformer.onnx", 145_000),
    ] {
        let bytes = read(&format!("../../../examples/{file}"));
        let graph = Graph::from_onnx(&bytes).or_else(|_| Graph::from_bytes(&bytes)).unwrap();
        let (input, output) = (&graph.inputs()[0], &graph.outputs()[0].row_shape);
        let labels: usize = output[..output.len() - 1].iter().product();
        let parameters = graph.parameter_count();
        for (optimizer, copies) in
            [(Optimizer::Sgd, 2), (Optimizer::Momentum, 4), (Optimizer::Adam, 5)]
        {
            for rows in [10, 64] {
                let data = Dataset {
                    inputs: vec![(
                        input.name.clone(),
                        Values::F32(vec![0.0; rows * input.row_len()]),
                    )],
                    labels: Some(Values::F32(vec![0.0; rows * labels])),
                    weights: None,
                };
                let options = FitOptions { optimizer, batch_size: rows, ..FitOptions::default() };
                let used = allocation_counter::measure(|| {
                    let mut model = model(&graph, Backend::Cpu);
                    block_on(model.fit(&data, &options).unwrap().finish()).unwrap();
                });
                // The graph's own copy of the weights was made before the measurement.
                let peak = used.bytes_max as f64 + 4.0 * parameters as f64;
                let formula = 4.0 * (copies * parameters + rows * each_row) as f64 + 250e3;
                let ratio = peak / formula;
                assert!((0.7..=1.0).contains(&ratio), "{file}, {optimizer:?}, {rows} rows: {peak}");
            }
        }
    }
}
