//! Loading fixtures, and comparing with them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use covey_engine::{Backend, Dataset, FitOptions, FitReport, Graph, Model, Values};
use pollster::block_on;
use serde::Deserialize;

pub const BACKENDS: &[Backend] = &[
    Backend::Cpu,
    #[cfg(feature = "gpu")]
    Backend::WebGpu,
];

pub type ByName = BTreeMap<String, Vec<f32>>;

#[derive(Deserialize)]
#[serde(untagged)]
enum Inputs {
    One(Vec<f32>),
    Named(ByName),
}

/// What PyTorch did, as `generate.py` describes it.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Expected {
    x: Inputs,
    y: Vec<i32>,
    weight: Option<Vec<f32>>,
    pub output: Vec<f32>,
    pub outputs: ByName,
    learning_rate: f32,
    batch_size: usize,
    epochs: u32,
    pub gradients: ByName,
    pub weights_after: ByName,
    pub loss: f32,
    pub accuracy: f32,
}

pub struct Case {
    pub graph: Graph,
    pub data: Dataset,
    pub options: FitOptions,
    pub expected: Expected,
}

pub fn folder() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

pub fn read(file: &str) -> Vec<u8> {
    std::fs::read(folder().join(file)).unwrap_or_else(|error| panic!("{file}: {error}"))
}

pub fn case(name: &str) -> Case {
    let graph = Graph::from_onnx_with(&read(&format!("{name}.onnx")), &mut |file| Ok(read(file)));
    let expected: Expected = serde_json::from_slice(&read(&format!("{name}.json"))).unwrap();
    let inputs = match &expected.x {
        Inputs::One(x) => vec![("x".to_owned(), Values::F32(x.clone()))],
        Inputs::Named(all) => all.clone().into_iter().map(|(k, x)| (k, Values::F32(x))).collect(),
    };
    Case {
        graph: graph.unwrap_or_else(|error| panic!("{name}: {error}")),
        data: Dataset {
            inputs,
            labels: Values::I32(expected.y.clone()),
            weights: expected.weight.clone(),
        },
        options: FitOptions {
            learning_rate: expected.learning_rate,
            batch_size: expected.batch_size,
            epochs: expected.epochs,
            shuffle: false,
            ..FitOptions::default()
        },
        expected,
    }
}

pub fn model(graph: &Graph, backend: Backend) -> Model {
    let model = block_on(Model::new(graph.clone(), backend)).unwrap_or_else(|error| {
        panic!("{error} Without a GPU, install a software adapter: apt install mesa-vulkan-drivers")
    });
    assert_eq!(model.backend(), backend);
    model
}

/// Trains from the graph's initial weights, and gives the report and the new weights.
pub fn train(model: &mut Model, data: &Dataset, options: &FitOptions) -> (FitReport, Vec<f32>) {
    model.set_weights(model.graph().clone().initial_weights()).unwrap();
    let report = block_on(model.fit(data, options).unwrap().finish()).unwrap();
    (report, block_on(model.weights()).unwrap())
}

#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32], what: &str) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    for (at, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let tolerance = 2e-6 + 2e-5 * expected.abs();
        assert!((actual - expected).abs() <= tolerance, "{what}[{at}]: {actual}, not {expected}");
    }
}

/// Compares flat weights with PyTorch's, and that the two train the same parameters.
#[track_caller]
pub fn assert_parameters(graph: &Graph, actual: &[f32], expected: &ByName, what: &str) {
    assert_eq!(graph.parameters().len(), expected.len(), "{what}: {:?}", graph.parameters());
    for parameter in graph.parameters() {
        let name = &parameter.name;
        assert_close(&actual[parameter.range.clone()], &expected[name], &format!("{what} {name}"));
    }
}
