//! Reads weights: a `state_dict`, in a safetensors or an ONNX file, matched by name.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use covey_engine::{Graph, StateTensor, StateValues, open_safetensors};
use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

const LISTED_NAMES: usize = 5;

pub enum WeightsFile<'a> {
    Onnx(Graph),
    Safetensors(&'a [u8]),
}

struct Tensor {
    shape: Vec<usize>,
    values: Vec<f32>,
    /// The relative error of the type that it was saved in. `None` for integers.
    rounding: Option<f32>,
}

impl From<StateTensor> for Tensor {
    fn from(StateTensor { shape, values, .. }: StateTensor) -> Self {
        Self::new(shape, values, f32::EPSILON)
    }
}

impl Tensor {
    fn new(shape: Vec<usize>, values: StateValues, rounding: f32) -> Self {
        let (values, rounding) = match values {
            StateValues::I64(values) => (values.iter().map(|&value| value as f32).collect(), None),
            StateValues::Bool(values) => (values.into_iter().map(f32::from).collect(), None),
            floats => (floats.into_floats().unwrap_or_default(), Some(rounding)),
        };
        Self { shape, values, rounding }
    }

    fn read(name: &str, view: &TensorView) -> Result<Self> {
        let rounding = match view.dtype() {
            Dtype::F16 => f16::EPSILON.into(),
            Dtype::BF16 => bf16::EPSILON.into(),
            _ => f32::EPSILON,
        };
        Ok(Self::new(view.shape().into(), StateValues::of(name, view)?, rounding))
    }

    /// Whether it is `exact`, but for the rounding of its type.
    fn is_copy_of(&self, exact: &[f32]) -> bool {
        let (rounding, least) = (self.rounding.unwrap_or(0.0), f32::from(f16::MIN_POSITIVE));
        let is_near =
            |(a, b): (&f32, &f32)| a == b || (a - b).abs() <= rounding * b.abs().max(least);
        self.values.iter().zip(exact).all(is_near)
    }
}

/// A tensor of any floating-point type, as `f32`s.
pub fn float_values(view: &TensorView) -> Result<Vec<f32>> {
    let Tensor { values, rounding, .. } = Tensor::read("rows", view)?;
    rounding.map(|_| values).context("the rows hold integers, and must hold floats")
}

/// The file's values for the graph's parameters.
pub fn weights(file: WeightsFile, graph: &Graph) -> Result<Vec<f32>> {
    let mut weights = vec![0.0; graph.parameter_count()];
    let state = graph.state(&weights)?;
    let is_known = |name: &str| state.iter().any(|tensor| tensor.name == name);
    let (mut given, tables) = (BTreeMap::new(), graph.tables());
    for (name, tensor) in read(file, &is_known)? {
        let name = if is_known(&name) { name } else { unwrapped(&name) };
        // No computation reads this count, so a graph need not list it.
        if !name.ends_with("num_batches_tracked") {
            ensure!(!given.contains_key(&name), "the file has {name:?} twice");
            given.insert(name, tensor);
        }
    }

    // The name under which each parameter was found. `save_model` keeps one name of a tied one.
    let mut found: Vec<Option<String>> = vec![None; graph.parameters().len()];
    for own in state {
        let (name, parameter) = (own.name.clone(), own.parameter);
        let Some(tensor) = given.remove(&name) else { continue };
        let (shape, wanted) = (&tensor.shape, &own.shape);
        ensure!(
            shape == wanted || tables.iter().all(|table| table.name != name),
            "{name:?} is a table, which a push leaves as it is; leave it out, and use `covey table import`"
        );
        ensure!(shape == wanted, "{name:?} has the shape {shape:?}, and the task's has {wanted:?}");
        let Some(at) = parameter else {
            ensure!(
                tensor.is_copy_of(&Tensor::from(own).values),
                "{name:?} differs from the task's, which does not train it and so keeps it in its \
                 graph; leave it out or as it was, or use `covey task restart`"
            );
            continue;
        };
        ensure!(tensor.rounding.is_some(), "{name:?} holds integers, and must hold floats");
        let is_finite = tensor.values.iter().all(|value| value.is_finite());
        ensure!(is_finite, "{name:?} has NaN or infinite values");
        let values = &mut weights[graph.parameters()[at].range.clone()];
        if let Some(other) = found[at].replace(name.clone()) {
            ensure!(*values == tensor.values, "{other:?} and {name:?} are tied, but differ");
        }
        values.copy_from_slice(&tensor.values);
    }

    // A task with no graph may have left a frozen base to its clients.
    for name in graph.order().filter(|_| !graph.can_run()).unwrap_or_default() {
        given.remove(&name);
    }
    let missing = graph.parameters().iter().zip(found).filter(|(_, found)| found.is_none());
    let faults = [
        listed("lacks", missing.map(|(parameter, _)| &parameter.name).collect()),
        listed("has the unknown", given.keys().collect()),
    ];
    let faults: Vec<String> = faults.into_iter().flatten().collect();
    ensure!(
        faults.is_empty(),
        "the file does not fit the task's model: it {}",
        faults.join(", and ")
    );
    Ok(weights)
}

fn read(file: WeightsFile, is_known: &dyn Fn(&str) -> bool) -> Result<Vec<(String, Tensor)>> {
    match file {
        WeightsFile::Onnx(graph) => {
            let state = graph.state(graph.initial_weights())?.into_iter();
            // Exporters differ in which constants they name.
            let named = state.filter(|each| each.parameter.is_some() || is_known(&each.name));
            Ok(named.map(|each| (each.name.clone(), each.into())).collect())
        }
        WeightsFile::Safetensors(bytes) => {
            let read =
                |(name, view): (&str, TensorView)| Ok((name.into(), Tensor::read(name, &view)?));
            open_safetensors(bytes)?.iter().map(read).collect()
        }
    }
}

/// A name without what `torch.compile` and `DistributedDataParallel` put into it.
pub fn unwrapped(name: &str) -> String {
    let name = name.replace("_orig_mod.", "");
    name.strip_prefix("module.").unwrap_or(&name).into()
}

fn listed(verb: &str, names: Vec<&String>) -> Option<String> {
    let shown: Vec<_> = names.iter().take(LISTED_NAMES).map(|name| format!("{name:?}")).collect();
    let more = match names.len() - shown.len() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    (!shown.is_empty()).then(|| format!("{verb} {}{more}", shown.join(", ")))
}
