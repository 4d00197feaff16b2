//! Outputs, gradients and trained weights against PyTorch's, on every back end.

use covey_engine::FitOptions;
use pollster::block_on;

use crate::support::{BACKENDS, Case, assert_close, assert_parameters, case, model, train};

fn compare(name: &str) {
    let Case { graph, data, options, expected } = case(name);
    for &backend in BACKENDS {
        let what = |part: &str| format!("{backend:?} {part}");
        let mut model = model(&graph, backend);
        let output = block_on(model.predict(&data.inputs, None)).unwrap();
        assert_close(&output, &expected.output, &what("first output"));
        for (name, values) in &expected.outputs {
            let output = block_on(model.predict(&data.inputs, Some(name))).unwrap();
            assert_close(&output, values, &what(name));
        }

        // One step moves each weight by its gradient times the rate. A large rate keeps the
        // weight's own rounding out of the comparison.
        let rate = 1024.0;
        let one_step = FitOptions { learning_rate: rate, max_steps: Some(1), ..options.clone() };
        let (_, moved) = train(&mut model, &data, &one_step);
        let steps = graph.initial_weights().iter().zip(&moved);
        let gradients: Vec<f32> = steps.map(|(before, after)| (before - after) / rate).collect();
        assert_parameters(&graph, &gradients, &expected.gradients, &what("gradient of"));

        let (report, weights) = train(&mut model, &data, &options);
        assert_parameters(&graph, &weights, &expected.weights_after, &what("trained"));
        let scores = [expected.loss, expected.accuracy];
        assert_close(&[report.loss, report.accuracy], &scores, &what("loss and accuracy"));
        assert_eq!((report.steps, report.examples), (4 * u64::from(options.epochs), 14));
    }
}

macro_rules! cases {
    ($($name:ident)*) => {
        $(
            #[test]
            fn $name() {
                compare(stringify!($name));
            }
        )*
    };
}

cases! {
    dense external weighted two_inputs elementwise handwritten
    conv conv_optimized conv_legacy windows_1d windows_2d windows_2d_legacy
    attention attention_dynamic attention_legacy
}
