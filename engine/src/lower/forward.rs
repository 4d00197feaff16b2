//! Walks a graph's nodes in order, and lowers or folds each.

use std::collections::HashMap;

use covey_kernels::integers::join;

use super::node::{Lowering, Mode, Notes};
use super::operators::{TABLES, find};
use super::widths::{Widths, wrap};
use super::{Node, Outputs, Value, arithmetic, logic};
use crate::error::{Error, Result, ensure, invalid};
use crate::ir::{Id, Op, Tape};
use crate::onnx::proto;
use crate::onnx::tensor::Known;
use crate::{Element, Parameter, Port, executor, limits, plan};

/// A model without its trained weights: all that lowering needs.
#[derive(Clone)]
pub struct Source {
    pub model: proto::Model,
    pub inputs: Vec<Port>,
    pub parameters: Vec<Parameter>,
    /// Their values stay in the model, and their ranges mean nothing.
    pub frozen: Vec<Parameter>,
}

/// A forward pass. Input `i` is `Op::Feed(i)`. The parameters are the first shared buffers, and
/// the frozen tensors follow.
#[derive(Default)]
pub struct Forward {
    pub tape: Tape,
    pub parameters: Vec<Id>,
    pub outputs: Vec<(Id, Element)>,
    pub notes: Notes,
}

pub fn forward(source: &Source, mode: Mode) -> Result<Forward> {
    let graph = &source.model.graph;
    let mut forward = Forward::default();
    let tape = &mut forward.tape;
    let mut values: HashMap<&str, Value> = HashMap::new();
    let mut widths = Widths::new(graph);
    for (index, port) in source.inputs.iter().enumerate() {
        let id = tape.push(Op::Feed(index), &[], [&[mode.rows], &port.row_shape[..]].concat())?;
        let value = if port.element == Element::F32 {
            Value::Float(id)
        } else {
            Value::Whole(tape.within(id, widths.bounds(&port.name)))
        };
        ensure!(values.insert(&port.name, value).is_none(), "\"{}\" is defined twice", port.name);
    }
    for (index, parameter) in source.parameters.iter().chain(&source.frozen).enumerate() {
        let id = tape.push(Op::Shared(index), &[], parameter.shape.clone())?;
        values.insert(&parameter.name, Value::Float(id));
        forward.parameters.extend((index < source.parameters.len()).then_some(id));
    }
    for tensor in &graph.initializer {
        if !values.contains_key(tensor.name.as_str()) {
            values.insert(&tensor.name, Value::Known(Known::read(tensor)?));
        }
    }

    for (index, proto) in graph.node.iter().enumerate() {
        let operator = &proto.op_type;
        let lowered = arguments(proto, &values).and_then(|inputs| {
            lower(Node { proto, index, inputs, mode, tape: &mut *tape, notes: &mut forward.notes })
        });
        let Outputs(outputs) = lowered.map_err(|error| match error {
            Error::InvalidModel(cause) => {
                invalid!("in {operator} node \"{}\", {cause}", proto.name)
            }
            other => other,
        })?;
        let kind = widths.follow(proto);
        for (name, value) in proto.output.iter().zip(outputs).filter(|(name, _)| !name.is_empty()) {
            let value = wrap(value, kind, tape, &mut forward.notes)?;
            ensure!(values.insert(name, value).is_none(), "\"{name}\" is defined twice");
        }
    }

    for proto::ValueInfo { name, .. } in &graph.output {
        let value = values.get(name.as_str());
        let value = value.ok_or_else(|| invalid!("no node gives its output \"{name}\""))?;
        let element = if value.is_float() { Element::F32 } else { Element::I64 };
        forward.outputs.push((value.on(tape, &mut forward.notes)?, element));
    }
    Ok(forward)
}

/// ONNX orders nodes so that each follows its inputs, so a cycle shows as an undefined name.
fn arguments(node: &proto::Node, values: &HashMap<&str, Value>) -> Result<Vec<Option<Value>>> {
    let argument = |name: &String| match values.get(name.as_str()) {
        _ if name.is_empty() => Ok(None),
        Some(value) => Ok(Some(value.clone())),
        None => Err(invalid!("input \"{name}\" is not a supported output of any earlier node")),
    };
    node.input.iter().map(argument).collect()
}

fn lower(mut node: Node) -> Result<Outputs> {
    let unknown = || Error::UnsupportedOperator(node.proto.op_type.clone());
    let lowering = find(TABLES, node.proto).ok_or_else(unknown)?;
    if find(&[arithmetic::OPERATORS, logic::OPERATORS], node.proto).is_some() {
        node.match_batches(None)?;
    }
    if node.inputs.iter().flatten().all(|input| matches!(input, Value::Known(_)))
        && let Some(folded) = fold(&mut node, lowering)?
    {
        return Ok(folded);
    }
    lowering(&mut node)
}

/// Lowers a node whose inputs are all known onto a tape of its own, and runs that on the CPU. It
/// gives `None` where that would take too much, and each step must do the work instead.
fn fold(node: &mut Node, lowering: Lowering) -> Result<Option<Outputs>> {
    let mut tape = Tape::default();
    let before = (node.notes.lookups.len(), node.notes.folded);
    let inputs = node.inputs.clone();
    let lowered = lowering(&mut Node { inputs, tape: &mut tape, notes: &mut *node.notes, ..*node });
    node.notes.lookups.truncate(before.0);
    let Outputs(mut outputs) = lowered?;

    let is_sequence = |value: &Value| matches!(value, Value::Sequence(_));
    let mut ids: Vec<Id> = Vec::new();
    for id in outputs.iter().filter_map(Value::id) {
        for which in 0..if tape.is_rounded(id) { 3 } else { 1 } {
            ids.push(tape.part(id, which)?);
        }
    }
    let lens: Vec<usize> = ids.iter().map(|&id| tape.len(id)).collect();
    let total = lens.iter().fold(0usize, |sum, &len| sum.saturating_add(len));
    let is_random = tape.nodes.iter().any(|node| matches!(node.op, Op::Shared(_)));
    if is_random || total > limits::FOLDED_AT_ONCE || outputs.iter().any(is_sequence) {
        node.notes.folded = before.1;
        return Ok(None);
    }
    if ids.is_empty() {
        return Ok(Some(Outputs(outputs)));
    }
    let plan = plan::compile(&tape, &ids, &[], &[])?;
    // Values that are only visited count for less than those that are kept. Half of the budget
    // stays for the shapes that later nodes cannot do without.
    let cost = total as u64 + (plan.memory() + plan.work()) / 16;
    let room = (limits::FOLDED / 2).saturating_sub(node.notes.folded).max(4 * limits::RANK);
    if cost > room as u64 {
        return Ok(None);
    }
    node.spend(&[cost as usize])?;

    let mut results = executor::evaluate(plan, &lens)?.into_iter();
    for output in &mut outputs {
        let Some(id) = output.id() else { continue };
        let (shape, mut next) = (tape.shape(id), || results.next().unwrap_or_default());
        let nearest = next();
        *output = Value::Known(if output.is_float() {
            Known::floats(shape, nearest)
        } else {
            let parts = if tape.is_rounded(id) { [next(), next()] } else { Default::default() };
            let mut values = Vec::new();
            for (at, &nearest) in nearest.iter().enumerate() {
                let [high, low] = parts.each_ref().map(|part| part.get(at).copied().unwrap_or(0.0));
                values.push(
                    join([nearest, high, low])
                        .ok_or_else(|| invalid!("an integer has no value"))?,
                );
            }
            Known::ints(shape, values)
        });
    }
    Ok(Some(Outputs(outputs)))
}
