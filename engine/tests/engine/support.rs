//! Loading fixtures, and comparing with them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use covey_engine::{
    Backend, Dataset, FitOptions, FitReport, Graph, Loss, Model, Parameter, Values,
};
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

#[derive(Deserialize)]
#[serde(untagged)]
enum LossName {
    Named(String),
    InGraph { output: String },
}

/// As the JavaScript API spells them.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Options {
    loss: LossName,
    optimizer: String,
    learning_rate: f32,
    batch_size: usize,
    epochs: u32,
    momentum: Option<f32>,
    weight_decay: Option<f32>,
    max_grad_norm: Option<f32>,
    #[serde(default)]
    proximal: f32,
    ignore_label: Option<i32>,
    output: Option<String>,
    #[serde(default)]
    freeze: Vec<String>,
}

/// What PyTorch did, as `generate.py` describes it.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Expected {
    x: Inputs,
    y: Option<Vec<f32>>,
    weight: Option<Vec<f32>>,
    pub output: Vec<f32>,
    pub outputs: ByName,
    options: Options,
    pub gradients: ByName,
    pub weights_after: ByName,
    pub loss: f32,
    pub accuracy: Option<f32>,
    pub state: BTreeMap<String, Vec<usize>>,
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
    let (given, usual) = (&expected.options, FitOptions::default());
    let options = FitOptions {
        loss: match &given.loss {
            LossName::Named(name) => name.parse().unwrap(),
            LossName::InGraph { output } => Loss::Output(output.clone()),
        },
        optimizer: given.optimizer.parse().unwrap(),
        learning_rate: given.learning_rate,
        batch_size: given.batch_size,
        epochs: given.epochs,
        shuffle: false,
        momentum: given.momentum.unwrap_or(usual.momentum),
        weight_decay: given.weight_decay,
        max_grad_norm: given.max_grad_norm,
        proximal: given.proximal,
        ignore_label: given.ignore_label.or(usual.ignore_label),
        output: given.output.clone(),
        freeze: given.freeze.clone(),
        ..usual
    };
    let labels = expected.y.clone().map(Values::F32);
    Case {
        graph: graph.unwrap_or_else(|error| panic!("{name}: {error}")),
        data: Dataset { inputs, labels, weights: expected.weight.clone() },
        options,
        expected,
    }
}

/// A fixture that has no expected values.
pub fn graph(name: &str) -> Graph {
    Graph::from_onnx(&read(&format!("{name}.onnx")))
        .unwrap_or_else(|error| panic!("{name}: {error}"))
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
        let tolerance = 1e-5 + 2e-5 * expected.abs();
        assert!((actual - expected).abs() <= tolerance, "{what}[{at}]: {actual}, not {expected}");
    }
}

/// Compares the parameters that PyTorch lists, and makes sure that the rest are `otherwise`.
#[track_caller]
pub fn assert_parameters(
    graph: &Graph,
    actual: &[f32],
    expected: &ByName,
    otherwise: &[f32],
    what: &str,
) {
    for name in expected.keys() {
        assert!(graph.parameters().iter().any(|one| one.name == *name), "{what} {name}: {graph:?}");
    }
    for Parameter { name, range, .. } in graph.parameters() {
        let expected = expected.get(name).map_or(&otherwise[range.clone()], Vec::as_slice);
        assert_close(&actual[range.clone()], expected, &format!("{what} {name}"));
    }
}
