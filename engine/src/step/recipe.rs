//! What a training step's plan depends on, and where it keeps its state.

use super::Objective;
use crate::error::Result;
use crate::ir::{Id, Op, Tape};
use crate::{FitOptions, Graph, Optimizer};

/// The learning rate and other numbers are not here: they are in a shared buffer, so changing
/// them needs no new plan.
#[derive(Clone, PartialEq)]
pub struct Recipe {
    pub(super) objective: Objective,
    pub(super) optimizer: Optimizer,
    pub(super) weighted: bool,
    pub(super) decays: bool,
    pub(super) clips: bool,
    pub(super) pulls: bool,
    /// For each parameter, whether a step may change it.
    pub(super) moves: Vec<bool>,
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
/// moments come after these, a buffer for each parameter, and then the [`anchors`](super::anchors).
#[derive(Clone, Copy)]
pub enum State {
    /// What [`settings`](super::settings) gives.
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

    pub(super) fn tensor(self, graph: &Graph, tape: &mut Tape) -> Result<Id> {
        tape.push(Op::Shared(self.index(graph)), &[], vec![self.len()])
    }
}

/// The length of each of the shared buffers that a model always has.
pub fn shared_lens(graph: &Graph) -> Vec<usize> {
    let tensors = graph.tensors().map(|tensor| tensor.range.len());
    tensors.chain(State::ALL.map(State::len)).collect()
}
