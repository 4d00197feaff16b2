//! Outputs that are probabilities, and classes that are not on the last axis, against PyTorch.

use covey_engine::{Backend, Dataset, FitOptions, Loss, Values};
use pollster::block_on;
use serde::Deserialize;

use crate::support::{
    BACKENDS, ByName, assert_close, assert_parameters, graph, model, read, train,
};

/// What `generate.py` writes into `outputs/`.
#[derive(Deserialize)]
struct Expected {
    x: Vec<f32>,
    steps: Vec<Step>,
}

#[derive(Deserialize)]
struct Step {
    output: String,
    /// PyTorch's.
    function: String,
    values: Vec<f32>,
    y: Vec<f32>,
    /// The loss and the accuracy.
    scores: [f32; 2],
    gradients: ByName,
}

fn dataset(x: &[f32], y: &[f32]) -> Dataset {
    let inputs = vec![("x".to_owned(), Values::F32(x.to_vec()))];
    Dataset { inputs, labels: Some(Values::F32(y.to_vec())), weights: None }
}

fn compare(name: &str, ending: &str, backend: Backend) {
    const RATE: f32 = 1024.0;
    let Expected { x, steps } =
        serde_json::from_slice(&read(&format!("outputs/{name}.json"))).unwrap();
    let graph = graph(&format!("{name}{ending}"));
    let (mut model, initial) = (model(&graph, backend), graph.initial_weights());
    assert_eq!(steps.len(), graph.outputs().len());
    for Step { output, function, values, y, scores, gradients } in steps {
        let (data, what) = (dataset(&x, &y), format!("{backend:?} {name}{ending} {output}"));
        model.set_weights(initial).unwrap();
        assert_close(
            &block_on(model.predict(&data.inputs, Some(&output))).unwrap(),
            &values,
            &what,
        );

        let loss = match function.as_str() {
            "hinge" => Loss::Hinge,
            binary if binary.starts_with("binary") => Loss::BinaryCrossEntropy,
            _ => Loss::CrossEntropy,
        };
        let output = Some(output);
        let options = FitOptions { loss, output, learning_rate: RATE, ..FitOptions::default() };
        let (report, moved) = train(&mut model, &data, &options);
        assert_close(&[report.loss, report.accuracy.unwrap()], &scores, &format!("{what} scores"));
        let found: Vec<f32> = initial.iter().zip(moved).map(|(a, b)| (a - b) / RATE).collect();
        assert_parameters(&graph, &found, &gradients, initial, &format!("{what} gradient of"));
    }
}

#[test]
fn probabilities_train_as_in_pytorch() {
    BACKENDS.iter().for_each(|&backend| compare("probabilities", "", backend));
    compare("probabilities", "_legacy", Backend::Cpu);
}

#[test]
fn classes_are_taken_from_where_the_model_leaves_them() {
    BACKENDS.iter().for_each(|&backend| compare("layouts", "", backend));
    compare("layouts", "_legacy", Backend::Cpu);
}

#[test]
fn a_sigmoid_that_is_right_scores_so() {
    let options = FitOptions { loss: Loss::BinaryCrossEntropy, ..FitOptions::default() };
    let data = dataset(&[-2.0, -1.0, 1.0, 2.0], &[0.0, 0.0, 1.0, 1.0]);
    let (report, _) = train(&mut model(&graph("sigmoid"), Backend::Cpu), &data, &options);
    let loss = ((-6f32).exp().ln_1p() + (-3f32).exp().ln_1p()) / 2.0;
    assert_close(&[report.loss, report.accuracy.unwrap()], &[loss, 1.0], "scores");
}

#[test]
fn a_confident_mistake_keeps_its_loss_and_its_gradient() {
    // In float32, these sigmoids are 0 and 1.
    let data = dataset(&[-50.0, 50.0], &[1.0, 0.0]);
    let options = FitOptions { loss: Loss::BinaryCrossEntropy, ..FitOptions::default() };
    for &backend in BACKENDS {
        let (report, weights) = train(&mut model(&graph("sigmoid"), backend), &data, &options);
        assert_close(&[report.loss, weights[0]], &[150.0, 2.5], "the loss and the weight");
    }
}

#[test]
fn saturated_probabilities_give_finite_steps() {
    let Expected { x, steps } =
        serde_json::from_slice(&read("outputs/probabilities.json")).unwrap();
    let graph = graph("probabilities");
    let mut model = model(&graph, Backend::Cpu);
    for Step { output, function, y, .. } in steps {
        // These overflow in the module itself, which takes `exp` of its logits as they are.
        let overflows = ["reciprocal_out", "odds_out", "written_out"].contains(&output.as_str());
        let scale = if overflows { 8.0 } else { 500.0 };
        let data = dataset(&Vec::from_iter(x.iter().map(|value| value * scale)), &y);
        let is_binary = function.starts_with("binary") || function == "hinge";
        let loss = if is_binary { Loss::BinaryCrossEntropy } else { Loss::CrossEntropy };
        let options = FitOptions { loss, output: Some(output.clone()), ..FitOptions::default() };
        let (report, weights) = train(&mut model, &data, &options);
        assert!(report.loss.is_finite() && weights.iter().all(|one| one.is_finite()), "{output}");
    }
}
