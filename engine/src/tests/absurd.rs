//! Well-formed files that make no sense, or ask for too much.

use prost::Message;

use super::onnx_cases::cases;
use super::operators::{with_buffers, with_constants};
use crate::lower::{self, Mode, Source, Training};
use crate::onnx::proto::{self, Attribute, Entry, Model, Node};
use crate::{FitOptions, Graph, Loss, Values, cpu, limits, plan};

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
        (|m| node(m, "Relu").output.insert(0, "x".into()), "\"x\" is defined twice"),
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
fn an_output_of_many_values_a_row_is_not_a_loss() {
    let mut model = fixture(include_bytes!("../../tests/fixtures/conv.onnx"));
    model.graph.output[0].name = node(&mut model, "Relu").output[0].clone();
    let graph = Graph::from_onnx(&model.encode_to_vec()).unwrap();
    assert_eq!(graph.outputs()[0].row_shape, [3, 8, 8]);
    let options =
        FitOptions { loss: Loss::Output(graph.outputs()[0].name.clone()), ..FitOptions::default() };
    let error = graph.check_training(&options).unwrap_err();
    assert!(error.to_string().contains("has shape [3, 8, 8]"), "{error}");
}

#[test]
fn a_saved_model_whose_parameter_was_renamed_is_refused() {
    let graph = Graph::from_onnx(include_bytes!("../../tests/fixtures/dense.onnx")).unwrap();
    let mut model = fixture(&graph.to_onnx(graph.initial_weights()).unwrap());
    model.graph.initializer[0].name = "renamed".into();
    node(&mut model, "Gemm").input[1] = "renamed".into();
    let error = Graph::from_onnx(&model.encode_to_vec()).unwrap_err().to_string();
    assert!(error.contains("lists parameter \"0.weight\""), "{error}");
}

#[test]
fn a_boolean_input_takes_only_0_and_1() {
    let mut model = fixture(include_bytes!("../../tests/fixtures/two_inputs.onnx"));
    let kind = model.graph.input[1].kind.as_mut().unwrap();
    kind.tensor_type.as_mut().unwrap().elem_type = proto::BOOL;
    let graph = Graph::from_onnx(&model.encode_to_vec()).unwrap();
    let rows = [1, 2].map(|flag| {
        let inputs = [
            ("x".into(), Values::F32(vec![0.0; 3])),
            ("counts".into(), Values::I32(vec![0, flag])),
        ];
        crate::data::inputs(&inputs, &graph).map(|table| table.rows).ok()
    });
    assert_eq!(rows, [Some(1), None]);
}

#[test]
fn a_recurrent_layer_of_a_million_steps_is_refused() {
    let mut model = fixture(include_bytes!("../../tests/fixtures/characters_legacy.onnx"));
    input_dims(&mut model)[1].dim_value = Some(1_000_000);
    let error = Graph::from_onnx(&model.encode_to_vec()).unwrap_err().to_string();
    assert!(error.contains("past the limit"), "{error}");
}

/// Changes a case as no flipped byte would: it stays well-formed, and its numbers are extreme.
fn spoil(model: &mut Model, random: &mut fastrand::Rng) {
    const NUMBERS: [i64; 12] = [0, 1, -1, 2, 3, -2, 9, -9, 1 << 20, 1 << 40, i64::MAX, i64::MIN];
    let graph = &mut model.graph;
    let (number, at) = (NUMBERS[random.usize(..NUMBERS.len())], random.usize(..1 << 16));
    let (node, inputs) = (&mut graph.node[0], graph.initializer.len() - graph.output.len());
    let tensor = &mut graph.initializer[at % inputs.max(1)];
    let (attributes, rank) = (node.attribute.len(), tensor.dims.len());
    match random.u32(..7) {
        0 if attributes > 0 => {
            let attribute = &mut node.attribute[at % attributes];
            (attribute.i, attribute.f) = (Some(number), Some(number as f32));
            random.choice(&mut attribute.ints).into_iter().for_each(|one| *one = number);
        }
        1 if !node.input.is_empty() => {
            let other = random.choice(node.input.clone()).filter(|_| number != 0);
            *random.choice(&mut node.input).unwrap() = other.unwrap_or_default();
        }
        2 if tensor.data_type == proto::INT64 && !tensor.raw_data.is_empty() => {
            *random.choice(tensor.raw_data.as_chunks_mut().0).unwrap() = number.to_le_bytes();
        }
        3 if rank > 0 => {
            tensor.dims[random.usize(..rank)] = 0;
            tensor.raw_data.clear();
        }
        4 => tensor.dims.insert(random.usize(..=rank), 1),
        5 => tensor.dims = vec![tensor.dims.iter().product()],
        _ => node.op_type = random.choice(lower::operators().collect::<Vec<_>>()).unwrap().into(),
    }
}

/// Plans the forward and the backward pass, and runs them unless they are large.
fn exercise(source: &Source, buffers: &[Vec<f32>]) -> crate::error::Result<()> {
    let training = Some(Training { moves: &vec![true; buffers.len()], key: buffers.len() });
    let mut forward = lower::forward(source, Mode { rows: 1, baked: None, training })?;
    let (y, tape) = (forward.outputs[0].0, &mut forward.tape);
    let gradients = tape.gradients(y, y, &forward.parameters)?;
    let results: Vec<_> = gradients.into_iter().flatten().chain([y]).collect();
    let plan = plan::compile(tape, &results, &[], &[])?;
    if plan.work() + plan.memory() < 1 << 20 {
        let lens: Vec<usize> = buffers.iter().map(Vec::len).chain([3]).collect();
        let mut device = cpu::Device::new(&lens)?;
        device.shared.iter_mut().zip(buffers).for_each(|(to, from)| to.copy_from_slice(from));
        device.start(&[super::machine::KEY], &|_| Ok(plan.clone()), Vec::new())?.step(&[0]);
    }
    Ok(())
}

#[test]
#[ignore = "left to `npm run test:full`, which installs ONNX's cases"]
fn spoiled_operators_never_panic() {
    let rounds = std::env::var("COVEY_MUTATIONS").map_or(60, |text| text.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(9);
    let (mut counts, mut panicked) = ([0; 2], Vec::new());
    for case in cases() {
        for round in 0..rounds {
            let mut model = case.clone();
            (0..random.u32(1..=3)).for_each(|_| spoil(&mut model, &mut random));
            let outcome = std::panic::catch_unwind(|| match round % 2 {
                0 => exercise(&with_constants(&model), &[]),
                _ => with_buffers(&model).and_then(|(source, buffers)| exercise(&source, &buffers)),
            });
            match outcome {
                Ok(result) => counts[usize::from(result.is_ok())] += 1,
                Err(_) => panicked.push(format!("{} in round {round}", case.graph.name)),
            }
        }
    }
    assert!(
        panicked.is_empty() && counts.iter().all(|&count| count > 100),
        "{counts:?} {panicked:?}"
    );
}
