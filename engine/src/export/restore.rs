//! Gives back their PyTorch names and layouts to parameters that an exporter folded into another
//! layout. The graph gets the nodes that the exporter folded away, so it computes the same.

use std::collections::{HashMap, HashSet};

use super::findings::changed;
use crate::error::{Result, ensure};
use crate::limits;
use crate::onnx::build::{Nodes, int};
use crate::onnx::{proto, tensor};

/// PyTorch's name for each quarter of an LSTM's weights, and each third of a GRU's, in ONNX's order.
const LSTM_GATES: &[usize] = &[0, 3, 1, 2];
const GRU_GATES: &[usize] = &[1, 0, 2];

/// How an input of a node is made from parameters.
pub enum Origin {
    /// It is this parameter.
    Same(String),
    Transposed(String),
    /// It is this vector, with axes of length 1 after it.
    Widened(String),
    /// It is these parameters of a recurrent layer end to end, each with its gates reordered.
    Stacked(Vec<String>),
}

/// The names that a recurrent node's input has in a module of PyTorch's, by their last part.
pub fn recurrent_names(node: &proto::Node, input: usize, layer: usize) -> Option<Vec<String>> {
    let kinds: &[&str] = match (node.op_type.as_str(), input) {
        ("LSTM" | "GRU" | "RNN", 1) => &["weight_ih"],
        ("LSTM" | "GRU" | "RNN", 2) => &["weight_hh"],
        ("LSTM" | "GRU" | "RNN", 3) => &["bias_ih", "bias_hh"],
        _ => return None,
    };
    let is_double = node.attribute.iter().any(|attribute| attribute.s() == b"bidirectional");
    let endings = &["", "_reverse"][..1 + usize::from(is_double)];
    let names = endings
        .iter()
        .flat_map(|end| kinds.iter().map(move |kind| format!("{kind}_l{layer}{end}")));
    Some(names.collect())
}

/// Rewrites a graph's nodes in order.
pub struct Restorer {
    tensors: Vec<proto::Tensor>,
    by_name: HashMap<String, usize>,
    nodes: Nodes,
    replaced: HashSet<String>,
    copied: usize,
}

impl Restorer {
    pub fn new(graph: &mut proto::Graph) -> Self {
        let tensors = std::mem::take(&mut graph.initializer);
        let by_name = tensors.iter().enumerate().map(|(at, one)| (one.name.clone(), at)).collect();
        Self {
            tensors,
            by_name,
            nodes: Nodes::new("restored"),
            replaced: HashSet::new(),
            copied: 0,
        }
    }

    /// The float initializer of this name.
    #[inline(never)]
    pub fn stored(&self, name: &str) -> Option<&proto::Tensor> {
        let tensor = &self.tensors[*self.by_name.get(name)?];
        (tensor.data_type == proto::FLOAT).then_some(tensor)
    }

    /// Adds an initializer, unless there is one of its name. The two must then be equal.
    pub fn store(&mut self, name: &str, dims: &[i64], values: &[f32]) -> Result<()> {
        self.copied += values.len();
        ensure!(
            self.copied <= limits::PARAMETERS,
            "it has more than {} parameters",
            limits::PARAMETERS
        );
        if let Some(&at) = self.by_name.get(name) {
            let same =
                self.tensors[at].dims == dims && *tensor::floats(&self.tensors[at])? == *values;
            return if same { Ok(()) } else { Err(changed("changed a copy of", name)) };
        }
        self.by_name.insert(name.into(), self.tensors.len());
        self.tensors.push(proto::Tensor {
            name: name.into(),
            dims: dims.into(),
            data_type: proto::FLOAT,
            raw_data: tensor::bytes(values),
            ..Default::default()
        });
        Ok(())
    }

    pub fn keep(&mut self, node: proto::Node) {
        self.nodes.all.push(node);
    }

    fn reshape(&mut self, x: String, dims: Vec<i64>) -> String {
        let shape = self.nodes.integers(dims);
        self.nodes.add("Reshape", &[&x, &shape], &[])
    }

    /// Makes an input of `node`, which is a float initializer, from its origin instead.
    pub fn restore(&mut self, node: &mut proto::Node, input: usize, origin: Origin) -> Result<()> {
        let old = node.input[input].clone();
        let Some(stored) = self.stored(&old) else { return Ok(()) };
        let (dims, values) = (stored.dims.clone(), tensor::floats(stored)?);
        node.input[input] = match (origin, &dims[..]) {
            _ if values.is_empty() => return Ok(()),
            (Origin::Same(name), _) if name == old => return Ok(()),
            (Origin::Same(name), _) => self.store(&name, &dims, &values).map(|()| name)?,
            (Origin::Transposed(name), &[rows, columns]) => {
                self.store(&name, &[columns, rows], &transposed(&values, columns as usize))?;
                self.nodes.add("Transpose", &[&name], &[])
            }
            (Origin::Widened(name), _) => {
                self.store(&name, &[values.len() as i64], &values)?;
                self.reshape(name, dims)
            }
            (Origin::Stacked(names), _) => self.unstack(&node.op_type, names, dims, &values)?,
            _ => return Err(changed("changed the shape of", &old)),
        };
        self.replaced.insert(old);
        Ok(())
    }

    fn unstack(
        &mut self,
        operator: &str,
        names: Vec<String>,
        dims: Vec<i64>,
        values: &[f32],
    ) -> Result<String> {
        let gates = match operator {
            "LSTM" => LSTM_GATES,
            "GRU" => GRU_GATES,
            _ => &[0],
        };
        let blocks = names.len() * gates.len();
        let width = dims.get(2).copied();
        ensure!(
            values.len().is_multiple_of(blocks * width.unwrap_or(1) as usize),
            "the weights of a recurrent layer have shape {dims:?}"
        );
        let block = values.len() / blocks;
        let rows = (block * gates.len()) as i64 / width.unwrap_or(1);
        let shape: Vec<i64> = [rows].into_iter().chain(width).collect();
        for (name, values) in names.iter().zip(values.chunks(block * gates.len())) {
            let mut own = values.to_vec();
            for (gate, &place) in values.chunks(block).zip(gates) {
                own[place * block..][..block].copy_from_slice(gate);
            }
            self.store(name, &shape, &own)?;
        }
        let names = Vec::from_iter(names.iter().map(String::as_str));
        let joined = self.nodes.add("Concat", &names, &[int("axis", 0)]);
        let by_gate = self.reshape(joined, vec![blocks as i64, -1]);
        let place = |at: usize| (at - at % gates.len() + gates[at % gates.len()]) as i64;
        let order = self.nodes.integers((0..blocks).map(place).collect());
        let ordered = self.nodes.add("Gather", &[&by_gate, &order], &[]);
        Ok(self.reshape(ordered, dims))
    }

    /// Puts the nodes and the initializers back, without the folded ones that nothing reads now.
    pub fn finish(mut self, graph: &mut proto::Graph) {
        for name in self.nodes.all.iter().flat_map(|node| &node.input) {
            self.replaced.remove(name);
        }
        self.tensors.retain(|tensor| !self.replaced.contains(&tensor.name));
        (graph.initializer, graph.node) = (self.tensors, self.nodes.all);
    }
}

/// Of a matrix with this many columns.
pub fn transposed(values: &[f32], columns: usize) -> Vec<f32> {
    (0..columns).flat_map(|column| values.iter().skip(column).step_by(columns).copied()).collect()
}
