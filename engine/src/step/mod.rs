//! Plans one step of prediction or of training.

mod logits;
mod loss;
mod optimizer;
mod recipe;
mod released;
mod train;

pub use loss::{Labels, Objective};
pub use optimizer::{anchors, buffer_lens, moment_lens, settings};
pub use recipe::{Recipe, State, shared_lens};

use crate::error::Result;
use crate::lower::Forward;
use crate::plan::{self, Plan};
use crate::{FitOptions, Form, Graph};

/// With a batch size, all that a plan depends on.
#[derive(Clone, PartialEq)]
#[allow(unpredictable_function_pointer_comparisons, reason = "at worst a plan is made again")]
pub enum Job {
    Predict {
        output: usize,
    },
    /// What [`Objective::logits`] gives.
    Logits(Objective),
    /// It brings its own planner, so that a page that only predicts fetches none of that code.
    Train(Recipe, fn(&Graph, &Recipe, usize) -> Result<Plan>),
}

impl Job {
    pub fn train(recipe: Recipe) -> Self {
        Self::Train(recipe, train::plan)
    }

    /// The output that it computes, unless it trains.
    pub fn output(&self) -> Option<usize> {
        match self {
            Self::Predict { output } | Self::Logits(Objective { output, .. }) => Some(*output),
            Self::Train(..) => None,
        }
    }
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
        Job::Train(recipe, plan) => plan(graph, recipe, rows),
    }
}

impl Graph {
    /// Plans a training step without running it.
    pub fn check_training(&self, options: &FitOptions) -> Result<()> {
        let job = Job::train(Recipe::new(self, options, false)?);
        plan(self, &job, options.batch_size).map(drop)
    }

    /// What labels the loss takes, and how many of them a row has.
    pub fn labels(&self, options: &FitOptions) -> Result<(Labels, usize)> {
        Objective::new(self, options).map(|objective| (objective.labels, objective.per_row))
    }

    /// How far apart a label's classes are in the output: 1, where they are on the last axis.
    pub fn class_stride(&self, options: &FitOptions) -> Result<usize> {
        Objective::new(self, options).map(|objective| objective.stride)
    }

    /// What the loss takes its output's values for.
    pub fn form(&self, options: &FitOptions) -> Result<Form> {
        Objective::new(self, options).map(|objective| objective.form)
    }
}
