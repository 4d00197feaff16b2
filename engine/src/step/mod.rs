//! Plans one step of prediction or of training: the forward pass, the loss and the optimizer.

mod logits;
mod loss;
mod optimizer;

pub use loss::{Labels, Objective};
pub use optimizer::{anchors, buffer_lens, moment_lens, settings};

use crate::error::{Error, Result, ensure};
use crate::ir::{Func, Id, Op, Tape, Update};
use crate::lower::{Forward, Training};
use crate::plan::{self, Plan};
use crate::{FitOptions, Graph, Optimizer};

/// With a batch size, all that a plan depends on.
#[derive(Clone, PartialEq)]
pub enum Job {
    Predict {
        output: usize,
    },
    /// What [`Objective::logits`] gives.
    Logits(Objective),
    Train(Recipe),
}

impl Job {
    /// The output that it computes, unless it trains.
    pub fn output(&self) -> Option<usize> {
        match self {
            Self::Predict { output } | Self::Logits(Objective { output, .. }) => Some(*output),
            Self::Train(_) => None,
        }
    }
}

/// The learning rate and other numbers are not here: they are in a shared buffer, so changing
/// them needs no new plan.
#[derive(Clone, PartialEq)]
pub struct Recipe {
    objective: Objective,
    optimizer: Optimizer,
    weighted: bool,
    decays: bool,
    clips: bool,
    pulls: bool,
    /// For each parameter, whether a step may change it.
    moves: Vec<bool>,
}

impl Recipe {
    pub fn new(graph: &Graph, options: &FitOptions, weighted: bool) -> Result<Self> {
        options.validate()?;
        let objective = Objective::new(graph, options)?;
        Ok(Self {
            moves: graph.moves(options, objective.output)?,
            objective,
            optimizer: options.optimizer,
            weighted,
            decays: options.decay() > 0.0,
            clips: options.max_grad_norm.is_some(),
            pulls: options.proximal > 0.0,
        })
    }
}

/// The shared buffers that come after the model's parameters and frozen tensors. An optimizer's
/// moments come after these, a buffer for each parameter, and then the [`anchors`].
#[derive(Clone, Copy)]
pub enum State {
    /// What [`settings`] gives.
    Settings,
    /// Two words of the seed, the number of steps taken, and Adam's two corrections so far.
    Clock,
    /// The weighted sums of the labels' losses and of their being classified right.
    Totals,
}

impl State {
    const ALL: [Self; 3] = [Self::Settings, Self::Clock, Self::Totals];

    pub fn index(self, graph: &Graph) -> usize {
        graph.tensors().count() + self as usize
    }

    pub fn first_moment(graph: &Graph) -> usize {
        graph.tensors().count() + Self::ALL.len()
    }

    fn len(self) -> usize {
        match self {
            Self::Settings => 6,
            Self::Clock => 5,
            Self::Totals => 2,
        }
    }

    fn tensor(self, graph: &Graph, tape: &mut Tape) -> Result<Id> {
        tape.push(Op::Shared(self.index(graph)), &[], vec![self.len()])
    }
}

/// The length of each of the shared buffers that a model always has.
pub fn shared_lens(graph: &Graph) -> Vec<usize> {
    let tensors = graph.tensors().map(|tensor| tensor.range.len());
    tensors.chain(State::ALL.map(State::len)).collect()
}

pub fn plan(graph: &Graph, job: &Job, rows: usize) -> Result<Plan> {
    match job {
        Job::Predict { output } => {
            let forward = graph.forward(rows, None)?;
            plan::compile(&forward.tape, &[forward.outputs[*output].0], &[], &[])
        }
        Job::Logits(objective) => {
            let Forward { mut tape, outputs, .. } = graph.forward(rows, None)?;
            let logits = objective.logits(&mut tape, outputs[objective.output].0, rows)?;
            plan::compile(&tape, &[logits], &[], &[])
        }
        Job::Train(recipe) => train(graph, recipe, rows),
    }
}

fn train(graph: &Graph, recipe: &Recipe, rows: usize) -> Result<Plan> {
    let training = Training { moves: &recipe.moves, key: State::Clock.index(graph) };
    let Forward { mut tape, parameters, outputs, notes } = graph.forward(rows, Some(training))?;
    let objective = &recipe.objective;
    let output = outputs[objective.output].0;
    let scored = objective.score(&mut tape, output, rows, graph.inputs().len(), recipe.weighted)?;

    let is_trained = |&index: &usize| recipe.moves[index] && !graph.parameters()[index].statistic;
    let trained: Vec<usize> = (0..parameters.len()).filter(is_trained).collect();
    let sources: Vec<Id> = trained.iter().map(|&index| parameters[index]).collect();
    let gradients = tape.gradients(scored.from, scored.seed, &sources)?;
    // As in PyTorch, a parameter that the loss does not depend on is not even decayed.
    let found = trained.into_iter().zip(gradients);
    let gradients: Vec<(usize, Id, Id)> =
        found.filter_map(|(index, found)| Some((index, parameters[index], found?))).collect();
    let name = &graph.outputs()[objective.output].name;
    if gradients.is_empty() && recipe.moves.contains(&false) {
        return Err(Error::InvalidOptions(format!(
            "output \"{name}\" depends only on frozen parameters"
        )));
    }
    ensure!(!gradients.is_empty(), "output \"{name}\" depends on no parameter that is trained");

    let (descents, mut updates) = optimizer::apply(&mut tape, graph, recipe, gradients)?;
    let one = tape.scalar(1.0)?;
    for (target, new) in notes.statistics {
        updates.push(Update { target, scale: one, delta: tape.binary(Func::Sub, new, target)? });
    }
    let target = State::Totals.tensor(graph, &mut tape)?;
    updates.push(Update { target, scale: one, delta: tape.reshape(scored.totals, &[2])? });
    plan::compile(&tape, &[], &descents, &updates)
}
