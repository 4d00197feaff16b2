//! A model that is only its tensors, with no nodes, inputs or outputs. The engine cannot run it, so
//! the engine's limits do not bind it, but it is frozen, stored and saved as any other is.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use safetensors::tensor::TensorView;

use super::ports::{Cost, Ports};
use super::{Graph, Inner};
use crate::error::{Result, ensure, invalid};
use crate::lower::Source;
use crate::onnx::roles::{self, Role};
use crate::onnx::{self, dtype, proto};
use crate::{Parameter, limits};

impl Graph {
    /// Whether it has nodes to run. One that was read from a safetensors file has none.
    pub fn can_run(&self) -> bool {
        !self.outputs().is_empty()
    }

    /// Refuses a model that [cannot run](Graph::can_run), as a page does.
    pub fn check_runs(&self) -> Result<()> {
        ensure!(self.can_run(), "{}", onnx::NO_GRAPH);
        Ok(())
    }

    /// The same model with these initial weights, and with nothing frozen or set aside.
    pub fn thawed(&self, weights: &[f32]) -> Result<Self> {
        if self.can_run() {
            return Self::from_onnx(&self.to_onnx(weights)?);
        }
        self.check_weights(weights)?;
        let mut model = self.0.source.model.clone();
        onnx::weights::put(&mut model.graph, self.parameters(), weights);
        roles::unmark(&mut model.graph);
        Self::of_tensors(model, &|_| false, true, Vec::new())
    }

    /// The tensors that training leaves alone, by name, in the types that their file had.
    pub(crate) fn fixed(&self) -> HashMap<&str, TensorView<'_>> {
        let graph = &self.0.source.model.graph;
        let tensors = graph.initializer.iter();
        let mut fixed: HashMap<_, _> =
            tensors.filter_map(|one| Some((one.name.as_str(), dtype::view(one).ok()?))).collect();
        for (name, role) in roles::read(graph) {
            if let Role::Tied(first) = role {
                fixed.extend(fixed.get(first.as_str()).cloned().map(|view| (name, view)));
            }
        }
        fixed
    }

    /// The `metadata_props` that [`Graph::metadata`] looks through.
    pub(crate) fn all_metadata(&self) -> impl Iterator<Item = (&str, &str)> {
        let entries = self.0.source.model.metadata_props.iter();
        entries.map(|entry| (entry.key.as_str(), entry.value.as_str()))
    }

    /// As [`Graph::from_bytes`].
    pub(super) fn from_stored_tensors(bytes: &[u8]) -> Result<Self> {
        let model = onnx::parse(bytes)?;
        ensure!(model.graph.output.is_empty(), "it is a damaged list of tensors");
        Self::of_tensors(model, &|one| !one.raw_data.is_empty(), false, Vec::new())
    }

    /// As [`Graph::new`].
    pub(super) fn of_tensors(
        mut model: proto::Model,
        is_frozen: &dyn Fn(&proto::Tensor) -> bool,
        has_weights: bool,
        warnings: Vec<String>,
    ) -> Result<Self> {
        let [parameters, frozen] = parameters(&model.graph, is_frozen)?;
        let mut weights = vec![0.0; parameters.last().map_or(0, |last| last.range.end)];
        let mut trained = parameters.iter().filter(|_| has_weights).peekable();
        for tensor in &mut model.graph.initializer {
            let Some(own) = trained.next_if(|own| own.name == tensor.name) else { continue };
            let bytes = std::mem::take(&mut tensor.raw_data);
            let pairs = weights[own.range.clone()].iter_mut().zip(bytes.as_chunks().0);
            pairs.for_each(|(weight, &bytes)| *weight = f32::from_le_bytes(bytes));
        }
        let ports = Ports {
            outputs: Vec::new(),
            has_rows: Vec::new(),
            meanings: Vec::new(),
            bounds: Vec::new(),
            row_cost: Cost { memory: 0, work: 0 },
            baked: None,
            joins_rows: false,
        };
        let source = Source { model, inputs: Vec::new(), parameters, frozen };
        Ok(Self(Arc::new(Inner { source, ports, weights, warnings })))
    }
}

/// As [`roles::parameters`], for tensors of any rank and number.
fn parameters(
    graph: &proto::Graph,
    is_frozen: &dyn Fn(&proto::Tensor) -> bool,
) -> Result<[Vec<Parameter>; 2]> {
    let roles: HashMap<&str, Role> = roles::read(graph).collect();
    let marks = graph.metadata_props.iter();
    let local: HashSet<&str> = marks.filter_map(|one| one.key.strip_prefix(roles::LOCAL)).collect();
    let mut lists: [Vec<Parameter>; 2] = Default::default();
    let (mut stored, mut total) = (HashSet::new(), 0);
    for tensor in &graph.initializer {
        let (name, (shape, len)) = (&tensor.name, dtype::shape(tensor)?);
        ensure!(stored.insert(name), "two tensors are named {name:?}");
        total = len.saturating_add(total);
        ensure!(total <= limits::VALUES, "it has more than {} values", limits::VALUES);
        let role = roles.get(name.as_str()).ok_or_else(|| invalid!("{name:?} has no role"))?;
        if !matches!(role, Role::Parameter | Role::Statistic) {
            continue;
        }
        ensure!(tensor.data_type == proto::FLOAT && len > 0, "{name:?} has no floats to train");
        let list = &mut lists[usize::from(is_frozen(tensor))];
        let start = list.last().map_or(0, |last| last.range.end);
        list.push(Parameter {
            name: name.clone(),
            shape,
            range: start..start + len,
            statistic: *role == Role::Statistic,
            local: local.contains(name.as_str()),
            table: false,
        });
    }
    Ok(lists)
}
