//! Exports that would train differently from their modules, with nothing wrong in their weights.

use covey_engine::{Dataset, FitOptions, Graph, Loss, Values};
use pollster::block_on;

use crate::support::{BACKENDS, assert_close, graph, model, read, train};

const LINE: &str = r#"torch.onnx.export(model, (x,), "model.onnx", optimize=False, external_data=False, dynamic_shapes=({0: "N"},))"#;

#[track_caller]
fn assert_warns(name: &str, parts: &[&str]) {
    let graph = graph(name);
    let has_all = |warning: &String| parts.iter().all(|part| warning.contains(part));
    assert!(graph.warnings().iter().any(has_all), "{name}: {:?}", graph.warnings());
}

#[test]
fn the_manual_gives_the_line_that_messages_give() {
    assert!(include_str!("../../../docs/exports.md").contains(LINE));
}

#[test]
fn an_example_of_one_row_is_refused_if_rows_are_indexed_or_paired() {
    for name in ["row_index", "row_index_legacy", "row_pairs"] {
        let file = read(&format!("refused_{name}.onnx"));
        let error = Graph::from_onnx(&file).unwrap_err().to_string();
        assert!(error.contains("indexes the rows") && error.contains(LINE), "{name}: {error}");
    }
}

#[test]
fn a_baked_batch_size_that_may_be_used_as_a_number_is_a_warning() {
    assert_warns("dense", &["batch size of 1 is baked in", LINE]);
    assert_warns("warned_batch_size", &["batch size of 2", "combines the rows", LINE]);
    assert_eq!(graph("last_token").warnings(), [""; 0]);

    let dense = graph("dense");
    let frozen = dense.freeze(&[dense.parameters()[0].name.clone()]).unwrap();
    assert_eq!(frozen.warnings(), dense.warnings());
}

#[test]
fn what_the_file_shows_to_differ_is_refused_for_training() {
    for (name, cause) in [
        ("warned_no_grad", "set freeze = [\"backbone\"]"),
        ("warned_detach", "removed \"detach\""),
        ("warned_batch_size", "\"var\" seems to count the rows"),
    ] {
        let error = graph(name).check_training(&FitOptions::default()).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_stop_of_the_gradient_that_the_file_cannot_show_is_a_warning() {
    assert_warns("warned_detach", &["removed \"clone\"", LINE]);
    assert_warns("dropout_legacy", &["removes detach() and torch.no_grad()", LINE]);
    assert!(graph("ranking").warnings().iter().all(|warning| !warning.contains("detach")));
}

#[test]
fn channel_dropout_drops_whole_channels_of_each_row_and_only_in_training() {
    let inputs = vec![("x".to_owned(), Values::F32(vec![0.0; 2 * 10]))];
    let data = Dataset { inputs, labels: Some(Values::F32(vec![9.0; 2 * 128])), weights: None };
    // With this rate, each value that is kept adds 1 to its channel's bias.
    let options =
        FitOptions { loss: Loss::Mae, learning_rate: 256.0 * 0.75, ..FitOptions::default() };
    for name in ["channel_dropout", "channel_dropout_baked"] {
        let original = graph(name);
        let initial = original.initial_weights();
        let saved = Graph::from_onnx(&original.to_onnx(initial).unwrap()).unwrap();
        let bias = saved.parameters().iter().find(|one| one.name == "0.bias").unwrap();
        let before = &initial[bias.range.clone()];
        for &backend in BACKENDS {
            let mut model = model(&saved, backend);
            let whole: Vec<f32> = before.iter().flat_map(|&bias| [bias; 2]).collect();
            let output = block_on(model.predict(&data.inputs, None)).unwrap();
            assert_close(&output, &whole.repeat(2), name);

            let (_, after) = train(&mut model, &data, &options);
            let moves = after[bias.range.clone()].iter().zip(before).map(|(now, then)| now - then);
            let count = |kept: f32| moves.clone().filter(|by| (by - kept).abs() < 1e-4).count();
            let [neither, one, both] = [0.0, 2.0, 4.0].map(count);
            assert_eq!(neither + one + both, 64, "{name}");
            assert!(one > 10 && both > 20, "{name}: {neither}, {one}, {both}");
        }
    }
}
