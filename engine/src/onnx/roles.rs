//! What each named tensor is to training, which Covey works out once and writes into the model.
//!
//! A stored graph and a saved model carry these entries, so neither is judged again by its exporter.

use std::collections::{HashMap, HashSet};

use super::proto::{self, Entry};
use super::refusals;
use crate::error::{Result, ensure, invalid};
use crate::{Parameter, limits};

const MARK: &str = "covey.roles";
const PREFIX: &str = "covey.role.";
pub const LOCAL: &str = "covey.local.";
/// On a parameter that its module does not train. It stays with the model, whatever the task.
const FROZEN: &str = "covey.frozen.";
/// Its value lists the places of the inputs that hold the table's keys.
pub const TABLE: &str = "covey.table.";

#[derive(Clone, PartialEq)]
pub enum Role {
    Parameter,
    /// A running mean or variance of a `BatchNormalization`.
    Statistic,
    /// Part of the module's state that training leaves alone.
    Buffer,
    /// A `num_batches_tracked` whose value the file does not hold.
    Counter,
    /// Another name for this parameter.
    Tied(String),
}

pub type Roles = Vec<(String, Role)>;

pub fn are_written(graph: &proto::Graph) -> bool {
    graph.metadata_props.iter().any(|entry| entry.key == MARK)
}

/// Replaces the exporter's notes, which hold stack traces with the author's paths.
pub fn write(graph: &mut proto::Graph, roles: Roles) {
    for node in &mut graph.node {
        node.metadata_props.retain(|note| note.key.starts_with("covey."));
    }
    graph.value_info.clear();
    graph.metadata_props = vec![Entry { key: MARK.into(), value: "1".into() }];
    let mut written = HashSet::new();
    for (name, role) in roles.into_iter().filter(|(name, _)| written.insert(name.clone())) {
        let value = match role {
            Role::Parameter => "parameter".into(),
            Role::Statistic => "statistic".into(),
            Role::Buffer => "buffer".into(),
            Role::Counter => "counter".into(),
            Role::Tied(other) => format!("tied to {other}"),
        };
        graph.metadata_props.push(Entry { key: format!("{PREFIX}{name}"), value });
    }
}

pub fn mark_local(graph: &mut proto::Graph, name: &str) {
    graph.metadata_props.push(Entry { key: format!("{LOCAL}{name}"), value: String::new() });
}

pub fn mark_frozen(graph: &mut proto::Graph, name: &str) {
    graph.metadata_props.push(Entry { key: format!("{FROZEN}{name}"), value: String::new() });
}

/// A saved model may go to a task with other trained and local parameters and tables, or none.
pub fn unmark(graph: &mut proto::Graph) {
    let marks = [LOCAL, TABLE, refusals::CHOSEN];
    graph.metadata_props.retain(|entry| !marks.iter().any(|mark| entry.key.starts_with(mark)));
}

pub fn read(graph: &proto::Graph) -> impl Iterator<Item = (&str, Role)> {
    graph.metadata_props.iter().filter_map(|Entry { key, value }| {
        let role = match value.as_str() {
            "parameter" => Role::Parameter,
            "statistic" => Role::Statistic,
            "buffer" => Role::Buffer,
            "counter" => Role::Counter,
            other => Role::Tied(other.strip_prefix("tied to ")?.into()),
        };
        Some((key.strip_prefix(PREFIX)?, role))
    })
}

/// The parameters and statistics in the order of the initializers, apart from those that
/// `is_frozen` picks or that are marked as frozen, and then those.
pub fn parameters(
    graph: &proto::Graph,
    is_frozen: &dyn Fn(&proto::Tensor) -> bool,
) -> Result<[Vec<Parameter>; 2]> {
    let roles: HashMap<&str, Role> = read(graph).collect();
    let [local, tables, frozen] = [LOCAL, TABLE, FROZEN].map(|mark| -> HashSet<&str> {
        graph.metadata_props.iter().filter_map(|entry| entry.key.strip_prefix(mark)).collect()
    });
    let mut lists: [Vec<Parameter>; 2] = Default::default();
    let (mut stored, mut total) = (HashSet::new(), 0);
    for tensor in &graph.initializer {
        let name = &tensor.name;
        ensure!(stored.insert(name.as_str()), "two tensors are named \"{name}\"");
        let Some(role @ (Role::Parameter | Role::Statistic)) = roles.get(name.as_str()) else {
            continue;
        };
        ensure!(tensor.data_type == proto::FLOAT, "parameter \"{name}\" is not float32");
        let shape = limits::shape(&tensor.dims)?;
        let len = limits::values(&shape)?;
        ensure!(len > 0, "parameter \"{name}\" is empty");
        total += len;
        ensure!(total <= limits::PARAMETERS, "it has more than {} parameters", limits::PARAMETERS);
        let list = &mut lists[usize::from(is_frozen(tensor) || frozen.contains(name.as_str()))];
        let start = list.last().map_or(0, |last| last.range.end);
        let (statistic, local) = (*role == Role::Statistic, local.contains(name.as_str()));
        list.push(Parameter {
            name: name.clone(),
            shape,
            range: start..start + len,
            statistic,
            local,
            table: tables.contains(name.as_str()),
        });
    }
    // Another tool may have renamed or folded tensors since the roles were written.
    let is_lost = |(name, role): &(&str, Role)| *role == Role::Parameter && !stored.contains(name);
    match read(graph).find(is_lost) {
        Some((name, _)) => Err(invalid!("it lists parameter \"{name}\" but does not hold it")),
        None => Ok(lists),
    }
}
