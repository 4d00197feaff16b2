//! Recurrent layers, unrolled over their steps.
//!
//! The inputs of all steps go through their weights in one product. Within a step every tensor is
//! `[1, batch, width]`, which is the shape that a product takes.

use super::{Node, Outputs, Table, Value};
use crate::error::{Result, ensure, invalid};
use crate::ir::{Func, Id, Tape};

pub const OPERATORS: Table = &[
    ("GRU", |node| layer(node, 3, gru)),
    ("LSTM", |node| layer(node, 4, lstm)),
    ("RNN", |node| layer(node, 1, plain)),
];

/// One direction's weights and settings.
struct Cell {
    hidden: usize,
    /// `[1, hidden, gates * hidden]`.
    weights: Id,
    /// Only a GRU that resets after its product keeps this apart from the input's bias.
    late_bias: Option<Id>,
    peepholes: Option<Id>,
    activation: Func,
}

/// The hidden state, and an LSTM's cell state.
type State = [Id; 2];
type Step = fn(&mut Tape, &Cell, Id, State) -> Result<State>;

impl Cell {
    fn gates(&self, tape: &mut Tape, all: Id, first: usize, count: usize) -> Result<Id> {
        tape.slice(all, 2, first * self.hidden, count * self.hidden)
    }

    /// `x + h × weights`, for some of the gates.
    fn mix(&self, tape: &mut Tape, x: Id, h: Id, first: usize, count: usize) -> Result<Id> {
        let (x, weights) =
            (self.gates(tape, x, first, count)?, self.gates(tape, self.weights, first, count)?);
        let product = tape.matmul(h, weights)?;
        tape.binary(Func::Add, product, x)
    }
}

fn plain(tape: &mut Tape, cell: &Cell, x: Id, [h, _]: State) -> Result<State> {
    let sum = cell.mix(tape, x, h, 0, 1)?;
    Ok([tape.unary(cell.activation, sum)?; 2])
}

/// The gates are input, output, forget and cell.
fn lstm(tape: &mut Tape, cell: &Cell, x: Id, [h, c]: State) -> Result<State> {
    let sums = cell.mix(tape, x, h, 0, 4)?;
    let gate = |tape: &mut Tape, which: usize, c: Id| {
        let mut sum = cell.gates(tape, sums, which, 1)?;
        if let Some(peepholes) = cell.peepholes {
            let peephole = cell.gates(tape, peepholes, which, 1)?;
            let seen = tape.binary(Func::Mul, c, peephole)?;
            sum = tape.binary(Func::Add, sum, seen)?;
        }
        tape.unary(Func::Sigmoid, sum)
    };
    let (input, forget) = (gate(tape, 0, c)?, gate(tape, 2, c)?);
    let new = cell.gates(tape, sums, 3, 1)?;
    let new = tape.unary(Func::Tanh, new)?;
    let (kept, added) = (tape.binary(Func::Mul, forget, c)?, tape.binary(Func::Mul, input, new)?);
    let c = tape.binary(Func::Add, kept, added)?;
    let (output, shown) = (gate(tape, 1, c)?, tape.unary(Func::Tanh, c)?);
    Ok([tape.binary(Func::Mul, output, shown)?, c])
}

/// The gates are update, reset and hidden.
fn gru(tape: &mut Tape, cell: &Cell, x: Id, [h, _]: State) -> Result<State> {
    let late = cell.late_bias.map(|bias| cell.mix(tape, bias, h, 0, 3)).transpose()?;
    let sums = match late {
        Some(late) => {
            let (x, late) = (cell.gates(tape, x, 0, 2)?, cell.gates(tape, late, 0, 2)?);
            tape.binary(Func::Add, x, late)?
        }
        None => cell.mix(tape, x, h, 0, 2)?,
    };
    let gates = tape.unary(Func::Sigmoid, sums)?;
    let (update, reset) = (cell.gates(tape, gates, 0, 1)?, cell.gates(tape, gates, 1, 1)?);
    let new = match late {
        Some(late) => {
            let (x, late) = (cell.gates(tape, x, 2, 1)?, cell.gates(tape, late, 2, 1)?);
            let late = tape.binary(Func::Mul, reset, late)?;
            tape.binary(Func::Add, x, late)?
        }
        None => {
            let h = tape.binary(Func::Mul, reset, h)?;
            cell.mix(tape, x, h, 2, 1)?
        }
    };
    let new = tape.unary(Func::Tanh, new)?;
    let difference = tape.binary(Func::Sub, h, new)?;
    let kept = tape.binary(Func::Mul, update, difference)?;
    Ok([tape.binary(Func::Add, new, kept)?; 2])
}

/// The activation of a plain RNN. The other layers may name only their default ones.
fn activation(node: &Node, gates: usize) -> Result<Func> {
    let named = node.attribute("activations").map_or(&[][..], |attribute| &attribute.strings);
    let usual: &[&[u8]] = match gates {
        1 if named.first().is_some_and(|name| name == b"Relu") => &[b"Relu"],
        1 => &[b"Tanh"],
        3 => &[b"Sigmoid", b"Tanh"],
        _ => &[b"Sigmoid", b"Tanh", b"Tanh"],
    };
    let is_usual = named.iter().zip(usual.iter().cycle()).all(|(name, usual)| name == usual);
    if !is_usual || node.attribute("clip").is_some() || node.int("input_forget", 0) != 0 {
        return Err(node.unsupported("with clipping, coupled gates or other activations"));
    }
    Ok(if usual[0] == b"Relu" { Func::Relu } else { Func::Tanh })
}

/// One direction's share of an input of this shape, as `[1, …]`.
fn share(node: &mut Node, input: usize, shape: [usize; 3], direction: usize) -> Result<Id> {
    let all = node.tensor(input)?;
    let all = node.tape.reshape(all, &shape)?;
    node.tape.slice(all, 0, direction, 1)
}

/// A state to start from, as `[directions, batch, hidden]`. One that is all alike fits any batch,
/// whichever size the exporter baked into it.
fn initial(node: &mut Node, input: usize, shape: &[usize]) -> Result<Id> {
    let filler = node.value(input).map_or(Some(0.0), |value| node.uniform(&value));
    if let Some(filler) = filler {
        return node.tape.filled(filler, shape);
    }
    let state = node.tensor(input)?;
    ensure!(node.shape(input)?.len() == 3, "input {input} must have three axes");
    let state = node.tape.swap(state, 0, usize::from(node.int("layout", 0) != 0))?;
    node.tape.broadcast(state, shape)
}

fn layer(node: &mut Node, gates: usize, step: Step) -> Result<Outputs> {
    let (&[_, _, width], &[directions, _, hidden]) = (&node.shape(0)?[..], &node.shape(2)?[..])
    else {
        return Err(invalid!("the input and the weights must have three axes"));
    };
    let backwards: &[bool] = match node.text("direction").unwrap_or(b"forward") {
        b"forward" => &[false],
        b"reverse" => &[true],
        b"bidirectional" => &[false, true],
        _ => &[],
    };
    ensure!(
        directions == backwards.len().max(1) && !backwards.is_empty(),
        "the weights do not fit the direction"
    );
    let (activation, x) = (activation(node, gates)?, node.tensor(0)?);
    let batch_first = usize::from(node.int("layout", 0) != 0);
    let x = node.tape.swap(x, 0, batch_first)?;
    let (steps, batch, all) = (node.tape.shape(x)[0], node.tape.shape(x)[1], gates * hidden);
    let x = node.tape.reshape(x, &[1, steps * batch, width])?;
    let lengths = node.optional(4)?.map(|lengths| node.tape.reshape(lengths, &[1, batch, 1]));
    let lengths = lengths.transpose()?;
    let shape = [directions, batch, hidden];
    let starts = [initial(node, 5, &shape)?, initial(node, 6, &shape)?];

    let (mut sequences, mut ends) = (Vec::new(), [Vec::new(), Vec::new()]);
    for (direction, &is_backward) in backwards.iter().enumerate() {
        let entering = share(node, 1, [directions, all, width], direction)?;
        let weights = share(node, 2, [directions, all, hidden], direction)?;
        let biases = match node.has(3) {
            true => share(node, 3, [directions, 2, all], direction)?,
            false => node.tape.filled(0.0, &[1, 2, all])?,
        };
        let peepholes = node.has(7).then(|| share(node, 7, [directions, 1, 3 * hidden], direction));
        let is_late = gates == 3 && node.int("linear_before_reset", 0) != 0;
        let tape = &mut *node.tape;
        let cell = Cell {
            hidden,
            weights: tape.transpose(weights)?,
            late_bias: is_late.then(|| tape.slice(biases, 1, 1, 1)).transpose()?,
            peepholes: peepholes.transpose()?,
            activation,
        };
        let bias = if is_late { tape.slice(biases, 1, 0, 1)? } else { tape.sum(biases, &[1])? };
        let entering = tape.transpose(entering)?;
        let sums = tape.matmul(x, entering)?;
        let sums = tape.binary(Func::Add, sums, bias)?;
        let sums = tape.reshape(sums, &[steps, batch, all])?;

        let start =
            [tape.slice(starts[0], 0, direction, 1)?, tape.slice(starts[1], 0, direction, 1)?];
        let next = |tape: &mut Tape, x, state| step(tape, &cell, x, state);
        let (sequence, end) = unroll(tape, sums, start, lengths, is_backward, &next)?;
        sequences.push(tape.reshape(sequence, &[steps, 1, batch, hidden])?);
        ends.iter_mut().zip(end).for_each(|(ends, end)| ends.push(end));
    }

    let tape = &mut *node.tape;
    let sequence = tape.concat(&sequences, 1)?;
    let mut outputs = vec![tape.permute(sequence, &[[0, 1, 2, 3], [2, 0, 1, 3]][batch_first])?];
    for ends in &ends {
        let end = tape.concat(ends, 0)?;
        outputs.push(tape.swap(end, 0, batch_first)?);
    }
    Ok(Outputs(outputs.into_iter().map(Value::Float).collect()))
}

/// Gives the hidden state of every step, and the last state. Past its length, a row keeps its
/// state and gives zeros.
fn unroll(
    tape: &mut Tape,
    inputs: Id,
    mut state: State,
    lengths: Option<Id>,
    is_backward: bool,
    next: &dyn Fn(&mut Tape, Id, State) -> Result<State>,
) -> Result<(Id, State)> {
    let steps = tape.shape(inputs)[0];
    let mut sequence = Vec::new();
    for count in 0..steps {
        let time = if is_backward { steps - 1 - count } else { count };
        let x = tape.slice(inputs, 0, time, 1)?;
        let new = next(tape, x, state)?;
        let Some(lengths) = lengths else {
            state = new;
            sequence.push(new[0]);
            continue;
        };
        let is_live = tape.scalar_with(Func::Less, time as f32, lengths)?;
        state = [tape.select(is_live, new[0], state[0])?, tape.select(is_live, new[1], state[1])?];
        sequence.push(tape.binary(Func::Gate, new[0], is_live)?);
    }
    if is_backward {
        sequence.reverse();
    }
    Ok((tape.concat(&sequence, 0)?, state))
}
