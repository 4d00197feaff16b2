//! Reading and writing files, and refusing those that are corrupt or would train differently.

use covey_engine::{Backend, Element, Error, FitOptions, Graph, Model, Port, StateValues};
use pollster::block_on;

use crate::pytorch::CASES;
use crate::support::{Case, assert_close, case, folder, graph, model, read, train};

fn refusal(name: &str) -> Error {
    Graph::from_onnx(&read(&format!("{name}.onnx"))).unwrap_err()
}

#[test]
fn the_example_model_is_described() {
    let graph = Graph::from_onnx(&read("../../../examples/mnist/2nn.onnx")).unwrap();
    let port =
        |name: &str, len| Port { name: name.into(), element: Element::F32, row_shape: vec![len] };
    assert_eq!(graph.inputs(), [port("x", 784)]);
    assert_eq!(graph.outputs(), [port("logits", 10)]);
    assert_eq!(graph.parameter_count(), 785 * 200 + 201 * 200 + 201 * 10);
    let first = &graph.parameters()[0];
    assert_eq!((&first.name[..], &first.shape[..]), ("0.weight", &[200, 784][..]));
    assert_eq!(first.range, 0..156_800);
    assert!(graph.to_bytes().len() < 2000);
}

#[test]
fn a_stored_graph_and_weights_make_the_same_model() {
    for name in ["external", "conv", "elementwise", "handwritten"] {
        let Case { graph, data, options, expected } = case(name);
        let bare = Graph::from_bytes(&graph.to_bytes()).unwrap();
        assert_eq!(bare.parameters(), graph.parameters());
        assert!(!String::from_utf8_lossy(&graph.to_bytes()).contains("pkg.torch.onnx"));
        assert_eq!(bare.initial_weights(), vec![0.0; graph.parameter_count()]);

        let whole = Graph::from_onnx(&bare.to_onnx(graph.initial_weights()).unwrap()).unwrap();
        let mut model = model(&whole, Backend::Cpu);
        assert_close(&block_on(model.predict(&data.inputs, None)).unwrap(), &expected.output, name);

        let (_, trained) = train(&mut model, &data, &options);
        let saved = Graph::from_onnx(&whole.to_onnx(&trained).unwrap()).unwrap();
        assert_eq!(saved.initial_weights(), trained);
        assert_eq!(saved.to_bytes(), graph.to_bytes());
        assert!(matches!(Graph::from_onnx(&graph.to_bytes()), Err(Error::InvalidModel(_))));
        assert!(matches!(graph.to_onnx(&[]), Err(Error::InvalidData(_))));
    }
}

#[test]
fn external_data_is_read_once_or_its_absence_explained() {
    let file = read("external.onnx");
    let mut asked = Vec::new();
    let graph = Graph::from_onnx_with(&file, &mut |name| {
        asked.push(name.to_owned());
        Ok(read(name))
    });
    assert_eq!(graph.unwrap().initial_weights(), case("dense").graph.initial_weights());
    assert_eq!(asked, ["external.onnx.data"]);

    assert!(refusal("external").to_string().contains("external_data=False"));
    let missing = Graph::from_onnx_with(&file, &mut |_| Err("no such file".into())).unwrap_err();
    assert!(missing.to_string().contains("\"external.onnx.data\": no such file"), "{missing}");
    let short = Graph::from_onnx_with(&file, &mut |_| Ok(vec![0; 8])).unwrap_err();
    assert!(short.to_string().contains("too short"), "{short}");
}

#[test]
fn missing_operators_are_all_named() {
    assert_eq!(refusal("unsupported"), Error::UnsupportedOperator("Det".into()));
}

#[test]
fn exports_that_changed_the_parameters_are_refused_with_the_right_line() {
    for (name, cause) in [
        ("folded", "parameter \"0.weight\""),
        ("folded_legacy", "into \"onnx::Conv"),
        ("statistics", "statistic \"1.running_mean\""),
        ("positions", "parameter \"places.weight\""),
        ("merged_legacy", "merged another parameter"),
    ] {
        let error = refusal(&format!("refused_{name}")).to_string();
        assert!(error.contains(cause) && error.contains("optimize=False"), "{name}: {error}");
    }
}

#[test]
fn a_suspicion_is_a_warning_and_a_sound_export_has_none() {
    for (name, expected) in [
        ("warned_buffer_legacy", "trains \"gain\", \"exponent\", \"offset\""),
        ("warned_dropout", "no dropout for \"1\""),
        ("conv_legacy", "removes dropout"),
        ("bag_legacy", "padding_idx"),
        ("tied_legacy", "trains them as \"mix.weight\""),
        ("elementwise", "leaves out \"unused\""),
    ] {
        let warnings = graph(name).warnings().join("\n");
        assert!(warnings.contains(expected), "{name}: {warnings}");
    }
    for name in
        ["mse", "conv_optimized", "handwritten", "residual", "lstm_optimized", "decoder", "dropout"]
    {
        assert_eq!(graph(name).warnings(), [""; 0], "{name}");
    }
}

#[test]
fn the_state_has_ties_buffers_and_counters() {
    let values = |graph: &Graph, name: &str| {
        let state = graph.state(graph.initial_weights()).unwrap();
        state.into_iter().find(|tensor| tensor.name == name).unwrap().values
    };
    let decoder = graph("decoder");
    assert_eq!(values(&decoder, "words.weight"), values(&decoder, "head.weight"));
    let lower = (0..25).map(|at| at % 5 <= at / 5).collect();
    assert_eq!(values(&decoder, "visible"), StateValues::Bool(lower));
    assert_eq!(values(&graph("residual"), "body.1.num_batches_tracked"), StateValues::I64(vec![0]));
}

#[test]
fn the_other_examples_are_ready_to_train() {
    let cnn = Graph::from_bytes(&read("../../../examples/mnist/cnn.graph")).unwrap();
    assert_eq!(cnn.parameter_count(), 1_663_370);
    let transformer = graph("../../../examples/transformer/transformer");
    assert_eq!(transformer.outputs()[0].row_shape, [32, 256]);
    for graph in [cnn, transformer] {
        assert_eq!(graph.check_training(&FitOptions::default()), Ok(()));
        assert_eq!(graph.warnings(), [""; 0]);
    }
}

#[test]
fn what_is_not_a_whole_model_is_refused() {
    let file = read("conv.onnx");
    for bytes in [&b""[..], b"<!doctype html>", &file[..file.len() / 2], &[0xff; 64]] {
        let error = Graph::from_onnx(bytes).unwrap_err();
        assert!(error.to_string().contains("not an ONNX file"), "{error}");
    }
}

/// Whatever is accepted is also trained, so a check that is missing shows as a kernel's panic.
#[test]
fn mutated_files_never_panic_or_take_much_memory() {
    let rounds = std::env::var("COVEY_MUTATIONS").map_or(300, |text| text.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(7);
    let (mut accepted, mut refused) = (0, 0);
    for name in CASES {
        let Case { graph, data, options, .. } = case(name);
        let originals = [read(&format!("{name}.onnx")), graph.to_bytes()];
        let external =
            std::fs::read(folder().join(format!("{name}.onnx.data"))).unwrap_or_default();
        for round in 0..rounds {
            let mut bytes = originals[round % 2].clone();
            for _ in 0..random.u32(1..=3) {
                mutate(&mut bytes, &mut random);
            }
            let used = allocation_counter::measure(|| {
                let loaded = match round % 2 {
                    0 => Graph::from_onnx_with(&bytes, &mut |_| Ok(external.clone())),
                    _ => Graph::from_bytes(&bytes),
                };
                let Ok(graph) = loaded else { return refused += 1 };
                accepted += 1;
                drop(graph.state(graph.initial_weights()));
                let mut model = block_on(Model::new(graph, Backend::Cpu)).unwrap();
                if let Ok(fit) =
                    model.fit(&data, &FitOptions { max_steps: Some(1), ..options.clone() })
                {
                    assert_eq!(block_on(fit.finish()).unwrap().steps, 1);
                }
            });
            assert!(used.bytes_max < 32 << 20, "{name}, round {round}: {used:?}");
        }
    }
    assert!(
        accepted.min(refused) > rounds * CASES.len() / 20,
        "{accepted} accepted, {refused} refused"
    );
}

/// These have the notes and names from which a graph is rewritten or its training refused.
#[test]
fn mutated_exports_never_panic() {
    let rounds = std::env::var("COVEY_MUTATIONS").map_or(60, |text| text.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(8);
    let entries = std::fs::read_dir(folder().join("exports")).unwrap();
    let mut paths = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
    paths.retain(|path| path.extension().is_some_and(|ending| ending == "onnx"));
    let others = ["masks_legacy", "masks_optimized", "masks_words", "probabilities_legacy"];
    paths.extend(others.map(|name| folder().join(format!("{name}.onnx"))));
    paths.sort();
    let (mut trained, mut refused) = (0, 0);
    for path in &paths {
        let file = std::fs::read(path).unwrap();
        let saved =
            Graph::from_onnx(&file).and_then(|graph| graph.to_onnx(graph.initial_weights()));
        let originals = [saved.unwrap_or_else(|_| file.clone()), file];
        for round in 0..rounds {
            let mut bytes = originals[round % 2].clone();
            mutate(&mut bytes, &mut random);
            match Graph::from_onnx(&bytes).map(|graph| graph.check_training(&FitOptions::default()))
            {
                Ok(Ok(())) => trained += 1,
                Ok(Err(_)) => refused += 1,
                Err(_) => {}
            }
        }
    }
    assert!(
        trained.min(refused) > rounds * paths.len() / 50,
        "{trained} trained, {refused} refused"
    );
}

/// Favours small changes to small bytes, which are mostly sizes, axes and settings.
fn mutate(bytes: &mut Vec<u8>, random: &mut fastrand::Rng) {
    let at = random.usize(..bytes.len());
    match random.u32(..10) {
        0 => bytes[at] = random.u8(..),
        1 => bytes[at] ^= 1 << random.u32(..8),
        2 => drop(bytes.splice(at..at + 1, [0xff; 9].into_iter().chain([1]))),
        _ => {
            let small = (at..bytes.len()).find(|&at| bytes[at] < 8).unwrap_or(at);
            bytes[small] = [0, 1, 2, 3, 4, 5, 0x7f][random.usize(..7)];
        }
    }
}
