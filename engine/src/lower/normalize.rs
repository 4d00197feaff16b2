//! Normalization and dropout, which are the operators that differ between training and prediction.

use super::{Node, Outputs, Table, Value};
use crate::error::{Result, ensure};
use crate::ir::{Func, Id, Op};

pub const OPERATORS: Table = &[
    ("BatchNormalization", batch_norm),
    ("Dropout", dropout),
    ("GroupNormalization", |node| group_norm(node, node.int("num_groups", 0))),
    ("InstanceNormalization", |node| group_norm(node, channels(node)? as i64)),
    ("LayerNormalization", layer_norm),
    ("RMSNormalization", rms_norm),
];

fn epsilon(node: &Node) -> f32 {
    node.float("epsilon", 1e-5)
}

fn channels(node: &Node) -> Result<usize> {
    let shape = node.shape(0)?;
    ensure!(shape.len() >= 2, "the input has no channel axis");
    Ok(shape[1])
}

/// An input with a value for each channel, shaped to broadcast over the first input.
fn by_channel(node: &mut Node, input: usize) -> Result<Id> {
    let mut shape = vec![1; node.shape(0)?.len()];
    shape[1] = channels(node)?;
    let values = node.tensor(input)?;
    node.tape.reshape(values, &shape)
}

/// The running statistic that an input is, if this step is to change it.
fn statistic(node: &Node, input: usize) -> Option<Id> {
    let id = node.value(input).ok()?.id()?;
    let Op::Shared(index) = node.tape.nodes[id.0].op else { return None };
    node.mode.training?.moves.get(index)?.then_some(id)
}

/// A layer that a step runs twice moves its statistics twice, as in PyTorch.
fn track(node: &mut Node, statistic: Id, seen: Id) -> Result<()> {
    let rate = 1.0 - node.float("momentum", 0.9);
    let tracked = &mut node.notes.statistics;
    let earlier = tracked.iter().position(|&(own, _)| own == statistic);
    let old = earlier.map_or(statistic, |at| tracked.swap_remove(at).1);
    let seen = node.tape.reshape(seen, &node.tape.shape(old))?;
    let change = node.tape.binary(Func::Sub, seen, old)?;
    let change = node.tape.scale(change, rate)?;
    tracked.push((statistic, node.tape.binary(Func::Add, old, change)?));
    Ok(())
}

/// Training uses the batch's own statistics, whatever `training_mode` says: PyTorch's default
/// exporter always writes 0. One value in a channel has no variance, so there, where PyTorch raises
/// an error, the running statistics are used.
fn batch_norm(node: &mut Node) -> Result<Outputs> {
    let (x, rank) = (node.tensor(0)?, node.shape(0)?.len());
    let count = node.tape.len(x) / channels(node)?;
    let (centred, variance) = match statistic(node, 3).zip(statistic(node, 4)) {
        Some((running_mean, running_variance)) if count > 1 => {
            let axes: Vec<usize> = (0..rank).filter(|&axis| axis != 1).collect();
            let [mean, centred, variance] = node.tape.moments(x, &axes)?;
            let unbiased = node.tape.scale(variance, count as f32 / (count - 1) as f32)?;
            track(node, running_mean, mean)?;
            track(node, running_variance, unbiased)?;
            (centred, variance)
        }
        _ => {
            let mean = by_channel(node, 3)?;
            (node.tape.binary(Func::Sub, x, mean)?, by_channel(node, 4)?)
        }
    };
    let (scale, bias, epsilon) = (by_channel(node, 1)?, by_channel(node, 2)?, epsilon(node));
    let factor = node.tape.inverse_deviation(variance, epsilon)?;
    let factor = node.tape.binary(Func::Mul, factor, scale)?;
    let y = node.tape.binary(Func::Mul, centred, factor)?;
    Ok(node.tape.binary(Func::Add, y, bias)?.into())
}

fn group_norm(node: &mut Node, groups: i64) -> Result<Outputs> {
    let (x, shape, channels) = (node.tensor(0)?, node.shape(0)?, channels(node)?);
    let groups = usize::try_from(groups).unwrap_or(0);
    ensure!(channels.is_multiple_of(groups), "{channels} channels do not make {groups} groups");
    let mut y = node.tape.normalize(x, node.tape.len(x) / shape[0] / groups, epsilon(node))?;
    for (input, func) in [(1, Func::Mul), (2, Func::Add)] {
        // Opset 18 has a value for each group, and later ones have one for each channel.
        let values = node.tensor(input)?;
        let len = node.tape.len(values);
        ensure!(len == channels || len == groups, "input {input} does not fit {channels} channels");
        let values = node.tape.reshape(values, &[len, 1])?;
        y = node.tape.reshape(y, &[shape[0], len, node.tape.len(x) / shape[0] / len])?;
        y = node.tape.binary(func, y, values)?;
    }
    Ok(node.tape.reshape(y, &shape)?.into())
}

/// Scales by the second input, and adds any third.
fn affine(node: &mut Node, mut y: Id) -> Result<Id> {
    for (input, func) in [(1, Func::Mul), (2, Func::Add)] {
        if let Some(values) = node.optional(input)? {
            let values = node.tape.broadcast(values, &node.tape.shape(y))?;
            y = node.tape.binary(func, y, values)?;
        }
    }
    Ok(y)
}

fn layer_norm(node: &mut Node) -> Result<Outputs> {
    let (x, shape, axis, epsilon) =
        (node.tensor(0)?, node.shape(0)?, node.axis(-1)?, epsilon(node));
    let normalized = node.tape.normalize(x, shape[axis..].iter().product(), epsilon)?;
    let mut outputs = vec![affine(node, normalized)?];
    if node.gives(1) || node.gives(2) {
        let [mean, _, variance] = node.tape.moments(x, &Vec::from_iter(axis..shape.len()))?;
        outputs.extend([mean, node.tape.inverse_deviation(variance, epsilon)?]);
    }
    Ok(Outputs(outputs.into_iter().map(Value::Float).collect()))
}

fn rms_norm(node: &mut Node) -> Result<Outputs> {
    let (x, rank, axis, epsilon) =
        (node.tensor(0)?, node.shape(0)?.len(), node.axis(-1)?, epsilon(node));
    let squares = node.tape.square(x)?;
    let mean = node.tape.mean(squares, &Vec::from_iter(axis..rank))?;
    let factor = node.tape.inverse_deviation(mean, epsilon)?;
    let normalized = node.tape.binary(Func::Mul, x, factor)?;
    Ok(affine(node, normalized)?.into())
}

/// Training drops values and prediction does not, whatever `training_mode` says.
fn dropout(node: &mut Node) -> Result<Outputs> {
    let (x, shape) = (node.tensor(0)?, node.shape(0)?);
    let ratio = if node.has(1) { node.number(1)? as f32 } else { 0.5 };
    ensure!((0.0..=1.0).contains(&ratio), "the ratio is {ratio}, and must be from 0 to 1");
    let tape = &mut *node.tape;
    let Some(training) = node.mode.training.filter(|_| ratio > 0.0) else {
        return Ok(Outputs(vec![Value::Float(x), Value::Whole(tape.filled(1.0, &shape)?)]));
    };
    let key = tape.push(Op::Shared(training.key), &[], vec![3])?;
    let noise = tape.push(Op::Noise { stream: node.index as u32 }, &[key], shape)?;
    let kept = tape.scalar_with(Func::AtMost, ratio, noise)?;
    let factors = tape.scale(kept, if ratio < 1.0 { 1.0 / (1.0 - ratio) } else { 0.0 })?;
    Ok(Outputs(vec![Value::Float(tape.binary(Func::Mul, x, factors)?), Value::Whole(kept)]))
}
