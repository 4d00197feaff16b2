//! Finds the lowering of each operator.

use super::node::{Lowering, Table};
use super::{
    activation, arithmetic, attention, constant, index, linear, logic, loss, normalize, parts,
    recurrent, reduce, shape, trigonometry, window,
};
use crate::error::{Error, Result};
use crate::onnx::{self, notes, proto};

pub const TABLES: &[Table] = &[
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

pub fn find(tables: &[Table], node: &proto::Node) -> Option<Lowering> {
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
