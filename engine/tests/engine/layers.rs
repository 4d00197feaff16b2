//! What comparing a whole run with PyTorch does not show: dropout, odd batches, and bad indexes.

use covey_engine::{Backend, Dataset, Error, FitOptions, Loss, Values};
use pollster::block_on;

use crate::pytorch::CASES;
use crate::support::{BACKENDS, Case, assert_close, case, graph, model, train};

/// With weights of 0 and biases of 1, the mean absolute error against 0 moves each bias by
/// exactly what dropout multiplied it by.
fn dropout_factors(name: &str, backend: Backend, seed: u64, steps: u32) -> Vec<f32> {
    let mut model = model(&graph(name), backend);
    model.set_weights(&[vec![0.0; 256], vec![1.0; 64]].concat()).unwrap();
    let inputs = vec![("x".to_owned(), Values::F32(vec![0.0; 4]))];
    assert_eq!(block_on(model.predict(&inputs, None)).unwrap(), [1.0; 64]);

    let data = Dataset { inputs, labels: Some(Values::F32(vec![0.0; 64])), weights: None };
    let options = FitOptions {
        loss: Loss::Mae,
        learning_rate: 0.25,
        epochs: steps,
        seed,
        ..FitOptions::default()
    };
    block_on(model.fit(&data, &options).unwrap().finish()).unwrap();
    block_on(model.weights()).unwrap()[256..].iter().map(|bias| (1.0 - bias) * 256.0).collect()
}

#[test]
fn dropout_is_seeded_scaled_and_off_in_prediction() {
    for name in ["dropout", "dropout_legacy"] {
        let first = dropout_factors(name, Backend::Cpu, 1, 1);
        assert!(first.iter().all(|&factor| factor == 0.0 || (factor - 4.0 / 3.0).abs() < 1e-4));
        for &backend in BACKENDS {
            assert_close(&dropout_factors(name, backend, 1, 1), &first, "the same seed");
            assert_ne!(dropout_factors(name, backend, 2, 1), first);
            // Over 150 steps a value's factor averages 1, with a deviation of 0.047.
            let means: Vec<f32> =
                dropout_factors(name, backend, 1, 150).iter().map(|sum| sum / 150.0).collect();
            assert!(means.iter().all(|mean| (mean - 1.0).abs() < 0.2), "{means:?}");
            assert!((means.iter().sum::<f32>() / 64.0 - 1.0).abs() < 0.025, "{means:?}");
        }
    }
}

/// An exporter bakes its example's size into the graph, and in one row an axis can go astray.
#[test]
fn every_model_gives_the_same_rows_in_a_batch_of_any_size() {
    // These losses depend on the other rows by design.
    for name in CASES.iter().filter(|name| !["contrastive", "soft_labels"].contains(name)) {
        let Case { graph, data, expected, .. } = case(name);
        let mut model = model(&graph, Backend::Cpu);
        for rows in 1..=5 {
            let first = |(name, values): &(String, Values)| match values {
                Values::F32(all) => {
                    (name.clone(), Values::F32(all[..all.len() / 14 * rows].to_vec()))
                }
                _ => unreachable!("the fixtures give floats"),
            };
            let output =
                block_on(model.predict(&Vec::from_iter(data.inputs.iter().map(first)), None));
            let wanted = &expected.output[..expected.output.len() / 14 * rows];
            assert_close(&output.unwrap(), wanted, &format!("{name} in {rows} rows"));
        }
    }
}

#[test]
fn the_back_ends_give_the_example_transformer_the_same_gradients() {
    let graph = graph("../../../examples/transformer/transformer");
    let mut random = fastrand::Rng::with_seed(2);
    let [x, y] = [0; 2].map(|_| Values::I32((0..320).map(|_| random.i32(0..256)).collect()));
    let data = Dataset { inputs: vec![("x".into(), x)], labels: Some(y), weights: None };
    // At this rate a step moves each weight by a hundred times its gradient.
    let options = FitOptions { learning_rate: 100.0, ..FitOptions::default() };
    let (_, first) = train(&mut model(&graph, Backend::Cpu), &data, &options);
    assert_ne!(first, graph.initial_weights());
    for &backend in BACKENDS {
        assert_close(&train(&mut model(&graph, backend), &data, &options).1, &first, "weights");
    }
}

#[test]
fn batch_norm_on_one_value_a_channel_keeps_its_running_statistics() {
    let Case { graph, data, options, .. } = case("residual");
    let options = FitOptions { batch_size: 1, ..options };
    let (report, weights) = train(&mut model(&graph, Backend::Cpu), &data, &options);
    assert!(report.loss.is_finite());
    let statistics = graph.parameters().iter().filter(|parameter| parameter.statistic);
    let still = statistics
        .filter(|one| weights[one.range.clone()] == graph.initial_weights()[one.range.clone()]);
    assert_eq!(
        Vec::from_iter(still.map(|one| &one.name)),
        ["head.1.running_mean", "head.1.running_var"]
    );
}

#[test]
fn a_token_out_of_range_is_refused_with_its_row() {
    for name in ["bag", "lstm", "decoder", "encoder_legacy"] {
        let Case { graph, mut data, options, .. } = case(name);
        for token in [11, -1] {
            let mut tokens = vec![1; 70];
            tokens[17] = token;
            data.inputs[0].1 = Values::I32(tokens);
            let cause = format!("input \"x\" has {token} in row 3, where it takes 0 to 10");
            assert_eq!(data.validate(&graph, &options), Err(Error::InvalidData(cause.clone())));
            let predicted = block_on(model(&graph, Backend::Cpu).predict(&data.inputs, None));
            assert_eq!(predicted, Err(Error::InvalidData(cause)));
        }
    }
}

#[test]
fn a_batch_of_only_ignored_labels_changes_nothing() {
    let Case { graph, mut data, options, .. } = case("decoder");
    data.labels = Some(Values::I32(vec![-100; 70]));
    for &backend in BACKENDS {
        let (report, weights) = train(&mut model(&graph, backend), &data, &options);
        assert_eq!((report.loss, &weights[..]), (0.0, graph.initial_weights()));
    }
}

#[test]
fn a_client_with_one_class_trains_as_usual() {
    let Case { graph, mut data, options, .. } = case("dense");
    data.labels = Some(Values::I32(vec![1; 14]));
    let options = FitOptions { epochs: 20, ..options };
    for &backend in BACKENDS {
        let mut model = model(&graph, backend);
        train(&mut model, &data, &options);
        let logits = block_on(model.predict(&data.inputs, None)).unwrap();
        assert!(logits.chunks(3).all(|row| row[1] > row[0].max(row[2])), "{logits:?}");
    }
}

#[test]
fn labels_must_suit_the_loss() {
    for (name, labels, cause) in [
        ("dense", None, "needs labels"),
        ("decoder", Some(vec![0.0; 14]), "14 labels, and a row takes 5"),
        ("binary_cross_entropy", Some(vec![2.0; 42]), "must be from 0 to 1"),
        ("hinge", Some(vec![0.5; 14]), "must be -1, 0 or 1"),
        ("mae", Some(vec![f32::NAN; 14]), "must be finite"),
    ] {
        let Case { graph, data, options, .. } = case(name);
        let data = Dataset { labels: labels.map(Values::F32), ..data };
        let error = data.validate(&graph, &options).unwrap_err();
        assert!(matches!(&error, Error::InvalidData(why) if why.contains(cause)), "{error}");
    }
    let Case { graph, data, options, .. } = case("ranking_scalar");
    let weighted = Dataset { weights: Some(vec![1.0; 14]), ..data };
    assert!(weighted.validate(&graph, &options).unwrap_err().to_string().contains("whole batch"));
}
