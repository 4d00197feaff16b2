//! Turns gradients into the changes that PyTorch's optimizers make.

use super::{Recipe, State};
use crate::error::Result;
use crate::ir::{ADAM_RATES, Descent, Func, Id, Op, Rule, Setting, Tape, Update};
use crate::{FitOptions, Graph, Optimizer, Parameter};

/// Where the proximal coefficient is in [`State::Settings`].
const PROXIMAL: usize = 5;

/// The values of [`State::Settings`]: the first four of [`Setting`], the largest norm, and the
/// proximal coefficient.
pub fn settings(options: &FitOptions) -> [f32; 6] {
    let (rate, decay) = (options.learning_rate, options.decay());
    // For plain SGD, adding the weights to their gradient is the same as shrinking them.
    let (decay, shrink) = match options.optimizer {
        Optimizer::Sgd | Optimizer::AdamW => (0.0, 1.0 - rate * decay),
        Optimizer::Momentum | Optimizer::Adam => (decay, 1.0),
    };
    [-rate, options.momentum, decay, shrink, options.max_grad_norm.unwrap_or(0.0), options.proximal]
}

impl Recipe {
    fn rule(&self) -> Rule {
        match self.optimizer {
            Optimizer::Sgd => Rule::Shrink,
            Optimizer::Momentum => Rule::Momentum,
            Optimizer::Adam | Optimizer::AdamW => Rule::Adam,
        }
    }
}

/// The length of each parameter's buffer of moments. A GPU has no empty buffers.
pub fn moment_lens(graph: &Graph, recipe: &Recipe) -> Vec<usize> {
    let each = match recipe.rule() {
        Rule::Shrink => return Vec::new(),
        Rule::Momentum => 1,
        Rule::Adam => 2,
    };
    let parameters = graph.parameters().iter().zip(&recipe.moves);
    parameters.map(|(one, &moves)| if moves { each * one.range.len() } else { 1 }).collect()
}

/// For each parameter that the proximal term pulls on, its index and that of the shared buffer
/// that holds its values from the start of the fit.
pub fn anchors(graph: &Graph, recipe: &Recipe) -> Vec<(usize, usize)> {
    let is_pulled = |&index: &usize| {
        let Parameter { statistic, local, .. } = graph.parameters()[index];
        recipe.pulls && recipe.moves[index] && !statistic && !local
    };
    let first = State::first_moment(graph) + moment_lens(graph, recipe).len();
    (0..recipe.moves.len()).filter(is_pulled).zip(first..).collect()
}

/// The lengths of the shared buffers that last for one fit: the moments, and then the anchors.
pub fn buffer_lens(graph: &Graph, recipe: &Recipe) -> Vec<usize> {
    let mut lens = moment_lens(graph, recipe);
    for (index, _) in anchors(graph, recipe) {
        lens.push(graph.parameters()[index].range.len());
    }
    lens
}

/// Takes each parameter's index, tensor and gradient.
pub fn apply(
    tape: &mut Tape,
    graph: &Graph,
    recipe: &Recipe,
    mut gradients: Vec<(usize, Id, Id)>,
) -> Result<(Vec<Descent>, Vec<Update>)> {
    let rule = recipe.rule();
    let given = State::Settings.tensor(graph, tape)?;
    let mut rate = tape.slice(given, 0, Setting::Rate as usize, 1)?;
    let mut clip = tape.filled(1.0, &[1])?;
    let is_plain = rule == Rule::Shrink && !recipe.clips;
    let (mut descents, mut updates) = (Vec::new(), Vec::new());

    let proximal = tape.slice(given, 0, PROXIMAL, 1)?;
    let pull_rate = tape.binary(Func::Mul, rate, proximal)?;
    let proximal = tape.reshape(proximal, &[])?;
    for (index, buffer) in anchors(graph, recipe) {
        let Some((_, target, gradient)) = gradients.iter_mut().find(|found| found.0 == index)
        else {
            continue;
        };
        let anchor = tape.push(Op::Shared(buffer), &[], tape.shape(*target))?;
        let drift = tape.binary(Func::Sub, *target, anchor)?;
        if is_plain {
            // Apart from it, a gradient's product can still add straight to the weights.
            updates.push(Update { target: *target, scale: pull_rate, delta: drift });
        } else {
            let pull = tape.binary(Func::Mul, drift, proximal)?;
            *gradient = tape.binary(Func::Add, *gradient, pull)?;
        }
    }
    if !is_plain {
        for (_, _, gradient) in &mut gradients {
            *gradient = tape.push(Op::Pack, &[*gradient], tape.shape(*gradient))?;
        }
    }
    if recipe.clips {
        let largest = tape.slice(given, 0, Setting::Clip as usize, 1)?;
        clip = clipping(tape, &gradients, largest)?;
        rate = tape.binary(Func::Mul, rate, clip)?;
    }

    let clock = State::Clock.tensor(graph, tape)?;
    let tick = tick(tape, clock)?;
    if rule == Rule::Adam || tape.nodes.iter().any(|node| matches!(node.op, Op::Noise { .. })) {
        updates.push(Update { target: clock, scale: tape.scalar(1.0)?, delta: tick });
    }
    let now = tape.binary(Func::Add, clock, tick)?;
    let parts = [tape.slice(given, 0, 0, Setting::Clip as usize)?, clip, tape.slice(now, 0, 3, 2)?];
    let settings = tape.concat(&parts, 0)?;

    let lens = moment_lens(graph, recipe);
    for (index, target, gradient) in gradients {
        if rule == Rule::Shrink {
            descents.extend(recipe.decays.then_some(Descent {
                rule,
                target,
                settings,
                moments: None,
            }));
            updates.push(Update { target, scale: rate, delta: gradient });
        } else {
            let buffer = Op::Shared(State::first_moment(graph) + index);
            let moments = Some((gradient, tape.push(buffer, &[], vec![lens[index]])?));
            descents.push(Descent { rule, target, settings, moments });
        }
    }
    Ok((descents, updates))
}

/// What a step adds to [`State::Clock`]. The correction `1 - βᵗ` is a moving average of ones, and
/// kept as such it has all its digits from the first step on.
fn tick(tape: &mut Tape, clock: Id) -> Result<Id> {
    let [first, second] = ADAM_RATES;
    let gained = tape.push(Op::Constant([0.0, 0.0, 1.0, first, second].into()), &[], vec![5])?;
    let rates = tape.push(Op::Constant([0.0, 0.0, 0.0, first, second].into()), &[], vec![5])?;
    let lost = tape.binary(Func::Mul, clock, rates)?;
    tape.binary(Func::Sub, gained, lost)
}

/// The factor by which `clip_grad_norm_` scales all the gradients.
fn clipping(tape: &mut Tape, gradients: &[(usize, Id, Id)], largest: Id) -> Result<Id> {
    let mut total = tape.filled(0.0, &[1])?;
    for &(_, _, gradient) in gradients {
        let flat = tape.reshape(gradient, &[tape.len(gradient)])?;
        let squares = tape.square(flat)?;
        let sum = tape.sum(squares, &[0])?;
        total = tape.binary(Func::Add, total, sum)?;
    }
    let norm = tape.unary(Func::Sqrt, total)?;
    let norm = tape.with_scalar(Func::Add, norm, 1e-6)?;
    let factor = tape.binary(Func::Div, largest, norm)?;
    tape.with_scalar(Func::Min, factor, 1.0)
}
