//! Reading and writing files, and refusing those that are corrupt or would train differently.

use covey_engine::{Backend, Element, Error, FitOptions, Graph, Model, Port};
use pollster::block_on;

use crate::support::{Case, assert_close, case, folder, model, read, train};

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
    assert!(graph.skeleton().len() < 2000);
}

#[test]
fn a_skeleton_and_weights_make_the_same_model() {
    for name in ["external", "conv", "elementwise", "handwritten"] {
        let Case { graph, data, options, expected } = case(name);
        let bare = Graph::from_skeleton(&graph.skeleton()).unwrap();
        assert_eq!(bare.parameters(), graph.parameters());
        assert!(!String::from_utf8_lossy(&graph.skeleton()).contains("pkg.torch.onnx"));
        assert_eq!(bare.initial_weights(), vec![0.0; graph.parameter_count()]);

        let whole = Graph::from_onnx(&bare.to_onnx(graph.initial_weights()).unwrap()).unwrap();
        let mut model = model(&whole, Backend::Cpu);
        assert_close(&block_on(model.predict(&data.inputs, None)).unwrap(), &expected.output, name);

        let (_, trained) = train(&mut model, &data, &options);
        let saved = Graph::from_onnx(&whole.to_onnx(&trained).unwrap()).unwrap();
        assert_eq!(saved.initial_weights(), trained);
        assert_eq!(saved.skeleton(), graph.skeleton());
        assert!(matches!(Graph::from_onnx(&graph.skeleton()), Err(Error::InvalidModel(_))));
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
    let Error::UnsupportedOperator(names) = refusal("refused_regularized") else { panic!() };
    assert!(names.contains("BatchNormalization") && names.contains("Dropout"), "{names}");
}

#[test]
fn exports_that_changed_the_parameters_are_refused_with_the_right_line() {
    for name in ["folded", "folded_legacy", "merged", "merged_legacy", "zero_bias", "buffer_legacy"]
    {
        let error = refusal(&format!("refused_{name}"));
        assert!(error.to_string().contains("optimize=False"), "{name}: {error}");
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
    let rounds = std::env::var("COVEY_MUTATIONS").map_or(3000, |text| text.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(7);
    let (mut accepted, mut refused) = (0, 0);
    for name in ["external", "conv", "windows_1d", "windows_2d", "attention_legacy", "handwritten"]
    {
        let Case { graph, data, options, .. } = case(name);
        let originals = [read(&format!("{name}.onnx")), graph.skeleton()];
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
                    _ => Graph::from_skeleton(&bytes),
                };
                let Ok(graph) = loaded else { return refused += 1 };
                accepted += 1;
                let mut model = block_on(Model::new(graph, Backend::Cpu)).unwrap();
                if let Ok(fit) = model.fit(&data, &FitOptions { max_steps: Some(1), ..options }) {
                    assert_eq!(block_on(fit.finish()).unwrap().steps, 1);
                }
            });
            assert!(used.bytes_max < 32 << 20, "{name}, round {round}: {used:?}");
        }
    }
    assert!(accepted > rounds / 4 && refused > rounds, "{accepted} accepted, {refused} refused");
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
