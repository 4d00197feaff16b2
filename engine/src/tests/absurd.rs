//! Well-formed files that make no sense, or ask for too much.

use prost::Message;

use crate::onnx::proto::{self, Attribute, Entry, Model, Node};
use crate::{FitOptions, Graph, limits};

fn fixture(bytes: &[u8]) -> Model {
    Model::decode(bytes).unwrap()
}

fn node<'a>(model: &'a mut Model, operator: &str) -> &'a mut Node {
    model.graph.node.iter_mut().find(|node| node.op_type == operator).unwrap()
}

fn set(model: &mut Model, operator: &str, name: &str, ints: &[i64]) {
    let attribute = Attribute { name: name.into(), ints: ints.into(), ..Attribute::default() };
    node(model, operator).attribute.insert(0, attribute);
}

fn input_dims(model: &mut Model) -> &mut [proto::Dimension] {
    let tensor = model.graph.input[0].kind.as_mut().unwrap().tensor_type.as_mut().unwrap();
    &mut tensor.shape.as_mut().unwrap().dim
}

/// Its result is small, but it would take billions of steps.
fn huge_pool(model: &mut Model) {
    set(model, "MaxPool", "kernel_shape", &[1 << 16; 2]);
    set(model, "MaxPool", "pads", &[(1 << 15) - 1; 4]);
}

#[test]
fn each_fault_is_named() {
    type Spoil = fn(&mut Model);
    let faults: [(Spoil, &str); 20] = [
        (|m| m.opset_import[0].version = 12, "opset is 12"),
        (|m| m.opset_import[0].version = 24, "opset is 24"),
        (|m| node(m, "Conv").input[0] = node(m, "Relu").output[0].clone(), "earlier node"),
        (|m| node(m, "Relu").output[0] = "x".into(), "\"x\" is defined twice"),
        (|m| node(m, "Relu").input.clear(), "input 0 is missing"),
        (|m| node(m, "Relu").domain = "com.example".into(), "com.example.Relu"),
        (|m| node(m, "Relu").op_type = "Gather".into(), "input 1 is missing"),
        (|m| set(m, "Conv", "strides", &[0, 1]), "strides must be 2 numbers"),
        (|m| set(m, "Conv", "pads", &[i64::MAX; 4]), "pads must be 4 numbers"),
        (|m| set(m, "Conv", "pads", &[60_000; 4]), "past the limit"),
        (|m| set(m, "MaxPool", "kernel_shape", &[9, 9]), "larger than the padded input"),
        (huge_pool, "past the limit"),
        (|m| m.graph.initializer[0].dims = vec![1 << 40, 1 << 40], "past the limit"),
        (|m| m.graph.initializer[0].dims = vec![1 << 27], "parameters"),
        (|m| m.graph.initializer[0].dims = vec![-1], "negative"),
        (|m| m.graph.initializer[0].raw_data.truncate(8), "has 2 values"),
        (|m| input_dims(m)[1].dim_value = Some(2), "do not fit an input of 2 channels"),
        (|m| input_dims(m)[2].dim_value = None, "needs a fixed length"),
        (|m| m.graph.node.resize(limits::NODES + 1, Node::default()), "nodes"),
        (|m| node(m, "Relu").input.resize(limits::FIELDS, String::new()), "fields"),
    ];
    for (spoil, expected) in faults {
        let mut model = fixture(include_bytes!("../../tests/fixtures/conv.onnx"));
        spoil(&mut model);
        let error = Graph::from_onnx(&model.encode_to_vec()).unwrap_err().to_string();
        assert!(error.contains(expected), "expected {expected}, got: {error}");
    }
}

#[test]
fn external_data_outside_the_folder_is_never_asked_for() {
    let outside =
        ["../a", "a/../../b", "/a", "\\a", "..\\a", "C:a", "file:a", "%2e%2e/a", ".. /a", ""];
    for location in outside {
        let mut model = fixture(include_bytes!("../../tests/fixtures/external.onnx"));
        for tensor in &mut model.graph.initializer {
            tensor.external_data = vec![Entry { key: "location".into(), value: location.into() }];
        }
        let loaded = Graph::from_onnx_with(&model.encode_to_vec(), &mut |asked| panic!("{asked}"));
        assert!(loaded.unwrap_err().to_string().contains("not a file in the model's folder"));
    }
}

#[test]
fn a_model_tied_to_its_baked_batch_size_is_refused() {
    let mut model = fixture(include_bytes!("../../tests/fixtures/dense.onnx"));
    // Flattening from axis 0 changes nothing in a batch of 1, and joins the rows of any other.
    let relu = node(&mut model, "Relu");
    relu.op_type = "Flatten".into();
    relu.attribute = vec![Attribute { name: "axis".into(), i: Some(0), ..Attribute::default() }];
    let error = Graph::from_onnx(&model.encode_to_vec()).unwrap_err().to_string();
    assert!(error.contains("only for batches of 1") && error.contains("dynamic_shapes"), "{error}");
}

#[test]
fn an_output_that_is_not_logits_can_be_predicted_but_not_trained() {
    let mut model = fixture(include_bytes!("../../tests/fixtures/conv.onnx"));
    model.graph.output[0].name = node(&mut model, "Relu").output[0].clone();
    let graph = Graph::from_onnx(&model.encode_to_vec()).unwrap();
    assert_eq!(graph.outputs()[0].row_shape, [3, 8, 8]);
    let error = graph.check_training(&FitOptions::default()).unwrap_err();
    assert!(error.to_string().contains("has shape [3, 8, 8]"), "{error}");
}
