//! Outputs, gradients, trained weights and state against PyTorch's, on every back end.

use std::collections::BTreeMap;

use covey_engine::{FitOptions, Graph, Optimizer};
use pollster::block_on;

use crate::support::{BACKENDS, Case, assert_close, assert_parameters, case, folder, model, train};

fn compare(name: &str) {
    let Case { graph: original, data, options, expected } = case(name);
    // What a client trains on has been stored and read back.
    let initial = original.initial_weights();
    let bare = Graph::from_bytes(&original.to_bytes()).unwrap();
    assert_eq!(bare.to_bytes(), original.to_bytes());
    let graph = Graph::from_onnx(&bare.to_onnx(initial).unwrap()).unwrap();
    let rows = data.validate(&graph, &options).unwrap();

    for &backend in BACKENDS {
        let what = |part: &str| format!("{backend:?} {part}");
        let mut model = model(&graph, backend);
        let output = block_on(model.predict(&data.inputs, None)).unwrap();
        assert_close(&output, &expected.output, &what("first output"));
        for (name, values) in &expected.outputs {
            let output = block_on(model.predict(&data.inputs, Some(name))).unwrap();
            assert_close(&output, values, &what(name));
        }

        // One step of plain SGD moves each weight by its gradient times the rate. A large rate
        // keeps the weight's own rounding out of the comparison.
        let rate = 1024.0;
        let one_step = FitOptions {
            optimizer: Optimizer::Sgd,
            learning_rate: rate,
            max_steps: Some(1),
            weight_decay: None,
            max_grad_norm: None,
            ..options.clone()
        };
        let (_, moved) = train(&mut model, &data, &one_step);
        let mut gradients: Vec<f32> =
            initial.iter().zip(&moved).map(|(a, b)| (a - b) / rate).collect();
        for statistic in graph.parameters().iter().filter(|parameter| parameter.statistic) {
            gradients[statistic.range.clone()].fill(0.0);
        }
        let zeros = vec![0.0; initial.len()];
        assert_parameters(&graph, &gradients, &expected.gradients, &zeros, &what("gradient of"));

        // The second fit shows that the first left no moments behind.
        for _ in 0..2 {
            let (report, weights) = train(&mut model, &data, &options);
            assert_parameters(&graph, &weights, &expected.weights_after, initial, &what("trained"));
            let scores = [report.loss, report.accuracy.unwrap_or(-1.0)];
            assert_close(
                &scores,
                &[expected.loss, expected.accuracy.unwrap_or(-1.0)],
                &what("scores"),
            );
            let steps = rows.div_ceil(options.batch_size) as u64 * u64::from(options.epochs);
            assert_eq!((report.steps, report.examples), (steps, rows as u64));
        }
    }

    // Only what a warning names may be missing from the state.
    let state = bare.state(initial).unwrap();
    let shapes: BTreeMap<_, _> = state.into_iter().map(|one| (one.name, one.shape)).collect();
    let mut wanted = expected.state;
    let is_excused = |name: &str| {
        original.warnings().iter().any(|text| text.contains(&format!("leaves out \"{name}\"")))
    };
    wanted.retain(|name, _| !is_excused(name));
    assert_eq!(shapes, wanted);
}

macro_rules! cases {
    ($($name:ident)*) => {
        $(
            #[test]
            fn $name() {
                compare(stringify!($name));
            }
        )*

        pub const CASES: &[&str] = &[$(stringify!($name)),*];
    };
}

cases! {
    dense external weighted two_inputs elementwise handwritten
    conv conv_optimized conv_legacy windows_1d windows_2d windows_2d_legacy
    attention attention_dynamic attention_legacy
    residual residual_eval residual_legacy residual_unfolded residual_frozen normalized_optimized
    norms norms_23 norms_legacy norms_optimized bag bag_legacy
    lstm lstm_legacy lstm_optimized gru gru_legacy characters characters_legacy characters_flat
    encoder encoder_23 encoder_legacy stack stack_optimized
    decoder decoder_23 decoder_legacy tied_legacy tied_optimized
    activations activations_legacy layout layout_legacy last_token classes_last
    hashing hashing_optimized hashing_legacy buckets buckets_legacy singular singular_legacy
    left_padded left_padded_23 left_padded_optimized left_padded_legacy
    binary_cross_entropy mse mae hinge hinge_zero_one multi_margin
    angles positions_legacy soft_labels
    ranking ranking_scalar contrastive saturated second_output
    sgd_decay sgd_clipped momentum momentum_tuned adam adam_decay adamw adamw_frozen
    proximal proximal_clipped
}

#[test]
fn every_fixture_with_expected_values_is_a_case() {
    for entry in std::fs::read_dir(folder()).unwrap() {
        let file = entry.unwrap().file_name().into_string().unwrap();
        assert!(file.strip_suffix(".json").is_none_or(|name| CASES.contains(&name)), "{file}");
    }
}
