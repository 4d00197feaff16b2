//! Modules whose training a plain ONNX graph does not hold: each trains as in its own framework, or
//! is refused with a cure that works.

use covey_engine::{Backend, Dataset, FitOptions, Graph, Loss, StateValues, Values};
use pollster::block_on;
use serde::Deserialize;

use crate::support::{BACKENDS, ByName, assert_close, graph, model, read};

/// As `exports.py` and `keras_exports.py` describe it.
#[derive(Deserialize)]
struct Expected {
    x: Vec<f32>,
    y: Option<Vec<f32>>,
    loss: f32,
    #[serde(default)]
    state: ByName,
    output: Option<Vec<f32>>,
}

/// By way of a saved model, which must mean what the export did.
fn open(name: &str) -> Graph {
    let first = graph(&format!("exports/{name}"));
    let bare = Graph::from_bytes(&first.to_bytes()).unwrap();
    let saved = Graph::from_onnx(&bare.to_onnx(first.initial_weights()).unwrap()).unwrap();
    assert_eq!(saved.to_bytes(), first.to_bytes(), "{name}");
    saved
}

fn options(graph: &Graph) -> FitOptions {
    let output = &graph.outputs()[0];
    let is_loss = output.row_shape.is_empty();
    let loss = if is_loss { Loss::Output(output.name.clone()) } else { Loss::CrossEntropy };
    FitOptions { loss, learning_rate: 0.1, batch_size: 5, shuffle: false, ..FitOptions::default() }
}

fn assert_trains(name: &str, graph: &Graph, options: &FitOptions) {
    let expected: Expected =
        serde_json::from_slice(&read(&format!("exports/{name}.json"))).unwrap();
    let inputs = vec![(graph.inputs()[0].name.clone(), Values::F32(expected.x))];
    let data = Dataset { inputs, labels: expected.y.map(Values::F32), weights: None };
    // A client has only the stored graph.
    let bare = Graph::from_bytes(&graph.to_bytes()).unwrap();
    for &backend in BACKENDS {
        let mut model = model(&bare, backend);
        model.set_weights(graph.initial_weights()).unwrap();
        let fit = model.fit(&data, options).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert_close(&[block_on(fit.finish()).unwrap().loss], &[expected.loss], name);
        if let Some(output) = &expected.output {
            assert_close(&block_on(model.predict(&data.inputs, None)).unwrap(), output, name);
            continue;
        }
        for tensor in bare.state(&block_on(model.weights()).unwrap()).unwrap() {
            if let StateValues::F32(values) = &tensor.values {
                let what = format!("{name} {}", tensor.name);
                assert_close(values, &expected.state[&tensor.name], &what);
            }
        }
    }
}

/// The model still predicts.
#[track_caller]
fn refusal(graph: &Graph, parts: &[&str]) -> String {
    let inputs = [(graph.inputs()[0].name.clone(), Values::F32(vec![0.5, 1.0, 2.0, 3.0]))];
    if !graph.outputs()[0].row_shape.is_empty() {
        assert_eq!(block_on(model(graph, Backend::Cpu).predict(&inputs, None)).unwrap().len(), 4);
    }
    let error = graph.check_training(&options(graph)).expect_err(parts[0]).to_string();
    assert!(parts.iter().all(|part| error.contains(part)), "{parts:?}: {error}");
    error
}

/// The patterns of a line such as `freeze = ["a", "b"]` in a message.
fn line(message: &str, key: &str) -> Vec<String> {
    let (_, rest) = message.split_once(&format!("{key} = ")).expect(message);
    serde_json::from_str(&rest[..=rest.find(']').unwrap()]).unwrap()
}

fn assert_all_train(names: &[&str]) {
    for name in names {
        let graph = open(name);
        assert_trains(name, &graph, &options(&graph));
    }
}

#[test]
fn a_layer_that_was_kept_in_eval_mode_stays_in_it() {
    assert_all_train(&["modes", "modes_optimized", "modes_legacy", "instance"]);
    assert_all_train(&["beside_dropout", "beside_dropout_legacy"]);
    assert_eq!(graph("exports/modes").warnings(), [""; 0]);
    // A task that froze the statistics to get this result is still valid.
    assert!(open("modes").freeze(&["2.running_*".into()]).is_ok());
}

#[test]
fn arguments_that_the_exporter_drops_are_restored() {
    assert_all_train(&["smoothing", "smoothing_optimized", "divisor", "attention_optimized"]);
}

#[test]
fn gradients_stop_where_they_do_in_pytorch() {
    assert_all_train(&["item", "detached", "harmless", "harmless_optimized", "weight_norm"]);
    assert_all_train(&["standardized"]);
}

#[test]
fn a_renamed_weight_is_not_named_after_the_bias_of_the_module_around_it() {
    assert_all_train(&["outer_bias_legacy"]);
}

#[test]
fn a_divisor_that_equals_the_baked_batch_size_by_chance_is_no_count_of_rows() {
    assert_all_train(&["two_heads"]);
}

#[test]
fn integers_that_are_divided_by_a_fraction_keep_their_buckets() {
    assert_all_train(&["bucketed", "bucketed_optimized"]);
}

#[test]
fn the_weights_of_a_loss_stay() {
    assert_all_train(&["class_weights_legacy"]);
}

#[test]
fn what_may_be_an_input_s_mean_waits_for_trainable() {
    let whole = open("shifted_legacy");
    refusal(&whole, &["\"shift\"", "`trainable`"]);
    let chosen = whole.train_only(&["a".into(), "b".into()]).unwrap();
    assert_trains("shifted_legacy", &chosen, &options(&whole));
}

#[test]
fn a_keras_layer_that_may_have_lost_its_bias_waits_for_trainable() {
    let cures = ["bias_initializer", "`trainable`"];
    refusal(&open("keras_fresh"), &["\"net.conv\", \"net.dense", cures[0], cures[1]]);
    let both = refusal(&open("keras_merged"), &["\"net.dense", cures[0], "/merged_input:0\""]);
    assert!(!both.contains("net.conv2d") && !both.contains("net.batch"), "{both}");

    let whole = open("keras_unbiased");
    refusal(&whole, &["no bias for \"net.plain\", and", cures[0], cures[1]]);
    assert_trains("keras_unbiased", &whole.train_only(&["*".into()]).unwrap(), &options(&whole));
}

#[test]
fn constants_of_keras_stay() {
    assert_all_train(&["keras_rescaling", "keras_by_feature", "keras_lstm"]);
    let normalized = open("keras_normalization");
    let error = normalized.check_training(&options(&normalized)).unwrap_err().to_string();
    assert!(
        error.contains("\"net/normalization/Sub/y:0\"") && error.contains("Rescaling"),
        "{error}"
    );
}

#[test]
fn the_trainable_line_of_a_refusal_trains_what_the_framework_does() {
    for (name, named) in [
        ("lora", "\"a.base_model.model.a.base_layer.weight\""),
        ("ia3", "\"a.base_model.model.a.weight\""),
        ("keras_batch_norm", "/batchnorm/mul:0\""),
    ] {
        let whole = open(name);
        let trainable = line(&refusal(&whole, &[named]), "trainable");
        let chosen = whole.train_only(&trainable).unwrap();
        assert_trains(name, &chosen, &options(&whole));
        assert_trains(name, &whole, &FitOptions { trainable, ..options(&whole) });

        // A saved model has nothing frozen, so it asks again.
        let saved = Graph::from_onnx(&chosen.to_onnx(chosen.initial_weights()).unwrap()).unwrap();
        refusal(&saved, &[named]);
        let all = FitOptions { trainable: vec!["*".into()], ..options(&whole) };
        assert_eq!(saved.check_training(&all), Ok(()));

        let freeze = chosen.frozen().into_iter().map(|(name, _)| name).collect();
        assert_trains(name, &whole, &FitOptions { freeze, ..options(&whole) });
    }
}

#[test]
fn the_freeze_line_of_a_refusal_trains_what_pytorch_does() {
    for (name, cure) in [("no_grad", ".detach()"), ("detach_optimized", "optimize=False")] {
        let whole = open(name);
        let freeze = line(&refusal(&whole, &[cure]), "freeze");
        assert_eq!(freeze, ["a"]);
        assert_trains(name, &whole.freeze(&freeze).unwrap(), &options(&whole));
        assert_trains(name, &whole, &FitOptions { trainable: vec!["b".into()], ..options(&whole) });
        let weight_only = FitOptions { freeze: vec!["a.weight".into()], ..options(&whole) };
        assert!(whole.check_training(&weight_only).is_err(), "{name}");
    }
}

#[test]
fn what_would_train_otherwise_is_refused_by_name_and_with_its_cure() {
    for (name, parts) in [
        ("lora_legacy", ["base_layer.weight\"", "trainable = [\"*lora_A\""]),
        ("keras_merged", ["/merged_input:0\"", "`trainable`"]),
        ("no_grad_statistic", ["\"amax\"", ".detach()"]),
        ("no_grad_in_autocast", ["\"linear", ".detach()"]),
        ("checkpoint", ["\"linear_1\"", "checkpoint"]),
        ("straight_optimized", ["removed \"detach\"", "optimize=False"]),
        ("folded_use", ["\"a.weight\"", "optimize=False"]),
        ("spectral", ["\"1.parametrizations.weight.0._u\"", "weight_norm"]),
        ("spectral_hook", ["\"1.weight_u\"", "weight_norm"]),
        ("buffer_changed", ["changes \"centre\"", "out of forward"]),
        ("parameter_changed", ["changes \"a.weight\"", "out of forward"]),
        ("scaled_by_frequency", ["embedding \"a\"", "scale_grad_by_freq"]),
        ("cumulative", ["BatchNorm \"1\"", "momentum=None"]),
        ("cumulative_legacy", ["BatchNorm \"1\"", "momentum=None"]),
        ("margins", ["\"loss\"", "multilabel_soft_margin_loss"]),
        ("counted", ["\"div\"", "dynamic_shapes"]),
    ] {
        refusal(&open(name), &parts);
    }
    // The optimizer would remove the `detach()` that the error asks for.
    refusal(&open("no_grad"), &[".detach()", "optimize=False"]);
    // Freezing `a` would stop its other gradient too.
    assert!(!refusal(&open("no_grad_statistic"), &["amax"]).contains("freeze"));
}

#[test]
fn float64_that_is_not_rounded_trains() {
    assert_all_train(&["double_softmax"]);
}

#[test]
fn what_would_also_predict_otherwise_is_not_read() {
    for (name, cause) in [
        ("max_norm", "\"a\" has a max_norm"),
        ("divisor_ceil", "ceil_mode"),
        ("double_hash", "rounds a float64 value"),
        ("projected", "proj_size of LSTM \"a\""),
    ] {
        let error = Graph::from_onnx(&read(&format!("exports/{name}.onnx"))).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}
