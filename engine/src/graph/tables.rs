//! Embedding tables whose rows are kept elsewhere. The model that is handed out has one frozen row
//! of each. Whoever receives it makes room for the rows at hand, and gives their places for keys.

use std::collections::HashSet;

use super::Graph;
use crate::Element;
use crate::error::Error;
use crate::onnx::proto::{self, Entry, Tensor};
use crate::onnx::{notes, roles};

/// Operators that only move the values of their first input about.
const MOVERS: [&str; 10] = [
    "Identity",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Flatten",
    "Transpose",
    "Slice",
    "Split",
    "Expand",
    "Gather",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    /// Of its parameter.
    pub name: String,
    pub dim: usize,
    /// The places, among the model's inputs, of those that hold its keys.
    pub inputs: Vec<usize>,
}

impl Graph {
    /// Makes tables of these parameters, or of these modules' weights, and drops their values.
    pub fn set_tables(&self, names: &[&str]) -> Result<Self, Error> {
        if names.is_empty() {
            return Ok(self.clone());
        }
        let mut model = self.filled();
        let tables: Vec<&str> =
            names.iter().map(|name| self.embedding(name)).collect::<Result<_, _>>()?;
        let mut inputs = vec![Vec::new(); tables.len()];
        let mut lookups = HashSet::new();
        for (at, port) in self.inputs().iter().enumerate() {
            let found = if port.element == Element::F32 {
                Vec::new()
            } else {
                lookups_by(&model.graph, &port.name, &tables)?
            };
            for (node, table) in found {
                lookups.insert(node);
                inputs[table].push(at.to_string());
            }
        }
        for (at, (&name, inputs)) in tables.iter().zip(inputs).enumerate() {
            let mut uses = model.graph.node.iter().enumerate();
            let other = uses.find(|(at, node)| {
                node.input.iter().any(|input| input == name) && !lookups.contains(at)
            });
            let fault = match other {
                _ if tables[..at].contains(&name) => "is named twice".into(),
                Some((_, node)) if node.op_type != "Gather" => {
                    format!("is also used by a {}, and a table can only be looked up", node.op_type)
                }
                Some(_) => {
                    "must be looked up by an input's values, with no arithmetic on them".into()
                }
                None if inputs.is_empty() => "is never looked up".into(),
                None => {
                    let key = format!("{}{name}", roles::TABLE);
                    model.graph.metadata_props.push(Entry { key, value: inputs.join(",") });
                    continue;
                }
            };
            return Err(Error::InvalidOptions(format!("\"{name}\" {fault}")));
        }
        resize(&mut model.graph, &tables, 1);
        let is_frozen =
            |tensor: &Tensor| tables.contains(&&tensor.name[..]) || self.is_frozen(tensor);
        Self::new(model, &is_frozen, true, self.0.warnings.clone())
    }

    /// The parameter's name.
    fn embedding(&self, name: &str) -> Result<&str, Error> {
        let names = [name.to_string(), format!("{name}.weight")];
        let matrices = || self.parameters().iter().filter(|each| each.shape.len() == 2);
        let found = matrices().find(|each| names.contains(&each.name));
        found.map(|each| each.name.as_str()).ok_or_else(|| {
            let known: Vec<_> = matrices().take(8).map(|each| each.name.as_str()).collect();
            Error::InvalidOptions(format!(
                "\"{name}\" is not a matrix that the task trains and shares, such as: {}",
                known.join(", ")
            ))
        })
    }

    fn is_frozen(&self, tensor: &Tensor) -> bool {
        self.0.source.frozen.iter().any(|one| one.name == tensor.name)
    }

    /// In the order in which [`Graph::set_tables`] was given them.
    pub fn tables(&self) -> Vec<Table> {
        let table = |Entry { key, value }: &Entry| {
            let name = key.strip_prefix(roles::TABLE)?;
            let &[_, dim] = &self.tensors().find(|each| each.name == name)?.shape[..] else {
                return None;
            };
            let inputs = value.split(',').filter_map(|at| at.parse().ok()).collect();
            Some(Table { name: name.into(), dim, inputs })
        };
        self.0.source.model.graph.metadata_props.iter().filter_map(table).collect()
    }

    /// Whether the input at this place holds keys.
    pub fn takes_keys(&self, input: usize) -> bool {
        self.tables().iter().any(|table| table.inputs.contains(&input))
    }

    /// The same model with each table a parameter of this many rows, all zero.
    pub fn with_rows(&self, rows: usize) -> Result<Self, Error> {
        let (mut model, tables) = (self.filled(), self.tables());
        let mut names = Vec::new();
        for table in &tables {
            crate::limits::values(&[rows, table.dim, 4 * tables.len()])?;
            names.push(table.name.as_str());
        }
        resize(&mut model.graph, &names, rows);
        let is_frozen =
            |tensor: &Tensor| !names.contains(&&tensor.name[..]) && self.is_frozen(tensor);
        Self::new(model, &is_frozen, true, Vec::new())
    }
}

fn resize(graph: &mut proto::Graph, tables: &[&str], rows: usize) {
    for tensor in graph.initializer.iter_mut().filter(|tensor| tables.contains(&&tensor.name[..])) {
        if let [own, dim] = &mut tensor.dims[..] {
            *own = rows as i64;
            (tensor.raw_data, tensor.float_data) = (vec![0; 4 * rows * *dim as usize], Vec::new());
        }
    }
}

/// Each node that looks an input's values up in one of the tables, with that table. The model will
/// see places and not keys, so an input that has such a use may have no other.
fn lookups_by(
    graph: &proto::Graph,
    input: &str,
    tables: &[&str],
) -> Result<Vec<(usize, usize)>, Error> {
    let (mut copies, mut lookups, mut other) = (HashSet::from([input]), Vec::new(), None);
    for (at, node) in graph.node.iter().enumerate() {
        let is_key =
            |place: usize| node.input.get(place).is_some_and(|name| copies.contains(&name[..]));
        let number =
            |name| node.attribute.iter().find(|each| each.name == name).and_then(|each| each.i);
        let table =
            tables.iter().position(|table| node.input.first().is_some_and(|first| first == table));
        let (kind, is_later) = (node.op_type.as_str(), (1..node.input.len()).any(is_key));
        let keeps_whole = kind == "Cast"
            && number("to").is_some_and(|to| [proto::INT32, proto::INT64].contains(&(to as i32)));
        match table {
            _ if kind == "Shape" || !(is_key(0) || is_later) => {}
            Some(table) if kind == "Gather" && matches!(number("axis"), None | Some(0)) => {
                lookups.push((at, table));
                let pads = notes::get(node, notes::PADDING).is_some();
                other = other.or(pads.then(|| "compared with a `padding_idx`".into()));
            }
            _ if !is_later && (keeps_whole || MOVERS.contains(&kind)) => {
                copies.extend(node.output.iter().map(String::as_str));
            }
            _ => other = other.or_else(|| Some(format!("used by a {kind}"))),
        }
    }
    let is_output = graph.output.iter().any(|output| copies.contains(&output.name[..]));
    match other.or(is_output.then(|| "an output".into())).filter(|_| !lookups.is_empty()) {
        Some(other) => Err(Error::InvalidOptions(format!(
            "input \"{input}\" holds keys, which can only be looked up in tables, but it is also \
             {other}; give the model a mask, or any other use of it, as an input of its own"
        ))),
        None => Ok(lookups),
    }
}
