//! Plans one step of prediction or of training: the forward pass, the loss and the optimizer.

use crate::error::{Result, ensure};
use crate::ir::{Func, Id, Op, Reduction, Tape, Update};
use crate::lower::Forward;
use crate::plan::{self, Plan};
use crate::{FitOptions, Graph, Loss, Optimizer};

/// With a batch size, all that a plan depends on.
#[derive(Clone, Copy, PartialEq)]
pub enum Job {
    Predict { output: usize },
    Train(Recipe),
}

/// The learning rate is not here: it is a shared buffer, so changing it needs no new plan.
#[derive(Clone, Copy, PartialEq)]
pub struct Recipe {
    loss: Loss,
    optimizer: Optimizer,
    weighted: bool,
}

impl Recipe {
    pub fn new(options: &FitOptions, weighted: bool) -> Self {
        Self { loss: options.loss, optimizer: options.optimizer, weighted }
    }
}

/// The shared buffers that come after the model's parameters.
#[derive(Clone, Copy)]
pub enum State {
    /// Minus the learning rate.
    Rate,
    /// The weighted sums of the rows' losses and of their being classified right.
    Totals,
}

impl State {
    const ALL: [Self; 2] = [Self::Rate, Self::Totals];

    pub fn index(self, graph: &Graph) -> usize {
        graph.parameters().len() + self as usize
    }

    pub fn len(self) -> usize {
        match self {
            Self::Rate => 1,
            Self::Totals => 2,
        }
    }

    fn tensor(self, graph: &Graph, tape: &mut Tape) -> Result<Id> {
        tape.push(Op::Shared(self.index(graph)), &[], vec![1, self.len()])
    }
}

/// The length of each of a model's shared buffers.
pub fn shared_lens(graph: &Graph) -> Vec<usize> {
    let parameters = graph.parameters().iter().map(|parameter| parameter.range.len());
    parameters.chain(State::ALL.map(State::len)).collect()
}

pub fn plan(graph: &Graph, job: Job, rows: usize) -> Result<Plan> {
    let forward = graph.forward(rows)?;
    match job {
        Job::Predict { output } => plan::compile(&forward.tape, &[forward.outputs[output]], &[]),
        Job::Train(recipe) => train(graph, forward, recipe, rows),
    }
}

fn train(graph: &Graph, forward: Forward, recipe: Recipe, rows: usize) -> Result<Plan> {
    let Forward { mut tape, parameters, outputs, .. } = forward;
    let columns = graph.inputs().len();
    let labels = tape.push(Op::Feed(columns), &[], vec![rows, 1])?;
    let weights = recipe.weighted.then(|| tape.push(Op::Feed(columns + 1), &[], vec![rows, 1]));
    let weights = weights.transpose()?;
    let shares = shares(&mut tape, weights, rows)?;

    let (seed, mut scores) = match recipe.loss {
        Loss::CrossEntropy => {
            let shape = vec![rows, graph.classes()?];
            let seed = tape.push(Op::CrossEntropy, &[outputs[0], labels, shares], shape)?;
            (seed, tape.push(Op::Second, &[seed], vec![rows, 2])?)
        }
    };
    let gradients = tape.gradients(outputs[0], seed, &parameters)?;
    ensure!(gradients.iter().any(Option::is_some), "its first output depends on no parameter");

    let rate = State::Rate.tensor(graph, &mut tape)?;
    let mut updates = Vec::new();
    for (&target, gradient) in parameters.iter().zip(gradients) {
        let Some(delta) = gradient else { continue };
        match recipe.optimizer {
            Optimizer::Sgd => updates.push(Update { target, scale: rate, delta }),
        }
    }

    if let Some(weights) = weights {
        scores = tape.binary(Func::Mul, scores, weights)?;
    }
    updates.push(Update {
        target: State::Totals.tensor(graph, &mut tape)?,
        scale: tape.scalar(1.0)?,
        delta: tape.reduce(Reduction::Sum, scores, &[0])?,
    });
    plan::compile(&tape, &[], &updates)
}

/// How much each row counts towards its batch's loss.
fn shares(tape: &mut Tape, weights: Option<Id>, rows: usize) -> Result<Id> {
    let Some(weights) = weights else {
        let shares = std::iter::repeat_n(1.0 / rows as f32, rows).collect();
        return tape.push(Op::Constant(shares), &[], vec![rows, 1]);
    };
    let total = tape.reduce(Reduction::Sum, weights, &[0])?;
    // A batch whose weights are all 0 then changes nothing, where 0 / 0 would ruin the model.
    let total = tape.with_scalar(Func::Add, total, f32::MIN_POSITIVE)?;
    tape.binary(Func::Div, weights, total)
}
