//! Lowers an ONNX graph to primitives for one batch size, folding whatever is known by then.
//!
//! Each submodule lists its operators in a table. A lowering describes the forward pass only.

mod activation;
mod arithmetic;
mod attention;
mod batch;
mod bounds;
mod constant;
mod forward;
mod index;
mod linear;
mod logic;
mod loss;
mod node;
mod normalize;
mod parts;
mod recurrent;
mod reduce;
mod shape;
mod singular;
mod trigonometry;
mod widths;
mod window;

pub use batch::Baked;
pub use bounds::bounds;
pub use forward::{Forward, Mode, Source, Training, forward};
use node::{Node, Outputs, Value};
pub use reduce::log_probabilities;

use crate::error::{Error, Result};
use crate::onnx::{self, notes, proto};

type Lowering = fn(&mut Node) -> Result<Outputs>;
type Table = &'static [(&'static str, Lowering)];

const TABLES: &[Table] = &[
    activation::OPERATORS,
    arithmetic::OPERATORS,
    attention::OPERATORS,
    constant::OPERATORS,
    index::OPERATORS,
    linear::OPERATORS,
    logic::OPERATORS,
    loss::OPERATORS,
    normalize::OPERATORS,
    parts::OPERATORS,
    recurrent::OPERATORS,
    reduce::OPERATORS,
    shape::OPERATORS,
    trigonometry::OPERATORS,
    window::OPERATORS,
];

fn find(tables: &[Table], node: &proto::Node) -> Option<Lowering> {
    let mut operators = tables.iter().copied().flatten();
    let (_, lowering) = operators.find(|(name, _)| *name == node.op_type)?;
    onnx::is_standard(&node.domain).then_some(*lowering)
}

#[cfg(test)]
pub fn operators() -> impl Iterator<Item = &'static str> {
    TABLES.iter().copied().flatten().map(|&(name, _)| name)
}

/// Refuses a graph with operators that have no lowering, and names them all, each with the first
/// module that uses it.
pub fn check_operators(graph: &proto::Graph) -> Result<()> {
    const MOST_NAMED: usize = 200;
    let (mut missing, mut named): (Vec<String>, Vec<String>) = Default::default();
    for node in graph.node.iter().filter(|node| find(TABLES, node).is_none()) {
        let name = match onnx::is_standard(&node.domain) {
            true => node.op_type.clone(),
            false => format!("{}.{}", node.domain, node.op_type),
        };
        if missing.len() < MOST_NAMED && !missing.contains(&name) {
            named.push(match notes::module(node).strip_suffix('.') {
                Some(module) => format!("{name} (in \"{module}\")"),
                None => name.clone(),
            });
            missing.push(name);
        }
    }
    if missing.is_empty() { Ok(()) } else { Err(Error::UnsupportedOperator(named.join(", "))) }
}
