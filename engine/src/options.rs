//! The choices that a caller makes about training.

use std::str::FromStr;

use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Backend {
    /// WebGPU if there is a hardware adapter and the model is large enough to gain, else the CPU.
    #[default]
    Auto,
    WebGpu,
    Cpu,
}

/// A batch's loss is the weighted mean over its labels.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Loss {
    /// On the logits or the probabilities of classes, with a class index for each row or each token.
    CrossEntropy,
    /// On logits or probabilities, with a label from 0 to 1 for each.
    BinaryCrossEntropy,
    Mse,
    Mae,
    /// On one score, with labels -1 (or 0) and 1. On several, PyTorch's `multi_margin_loss`.
    Hinge,
    /// The graph's output of this name, a scalar or one value a row, is the loss. Labels are unused.
    Output(String),
}

impl Loss {
    /// Whether a guess is right or wrong, so that training has an accuracy.
    pub fn has_classes(&self) -> bool {
        matches!(self, Self::CrossEntropy | Self::BinaryCrossEntropy | Self::Hinge)
    }
}

/// As in PyTorch, with its defaults. Each fit starts without moments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Optimizer {
    Sgd,
    Momentum,
    Adam,
    AdamW,
}

impl FromStr for Loss {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let choices = [
            ("cross-entropy", Self::CrossEntropy),
            ("binary-cross-entropy", Self::BinaryCrossEntropy),
            ("mse", Self::Mse),
            ("mae", Self::Mae),
            ("hinge", Self::Hinge),
        ];
        choose("loss", name, &choices)
    }
}

impl FromStr for Optimizer {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let choices = [
            ("sgd", Self::Sgd),
            ("momentum", Self::Momentum),
            ("adam", Self::Adam),
            ("adamw", Self::AdamW),
        ];
        choose("optimizer", name, &choices)
    }
}

fn choose<T: Clone>(what: &str, name: &str, choices: &[(&str, T)]) -> Result<T> {
    let found = choices.iter().find(|(known, _)| *known == name);
    found.map(|(_, choice)| choice.clone()).ok_or_else(|| {
        let names: Vec<&str> = choices.iter().map(|&(known, _)| known).collect();
        let names = names.join("\", \"");
        Error::InvalidOptions(format!("the {what} \"{name}\" is not supported; use \"{names}\""))
    })
}

#[derive(Clone, Debug, PartialEq)]
pub struct FitOptions {
    pub loss: Loss,
    pub optimizer: Optimizer,
    pub learning_rate: f32,
    pub epochs: u32,
    /// An epoch's last batch may be short.
    pub batch_size: usize,
    /// Draws a new order of the rows for each epoch.
    pub shuffle: bool,
    pub max_steps: Option<u64>,
    /// Decides the shuffling and the dropout, alike on every platform and back end.
    pub seed: u64,
    /// For [`Optimizer::Momentum`].
    pub momentum: f32,
    /// `None` is PyTorch's default: 0.01 for [`Optimizer::AdamW`], and else 0.
    pub weight_decay: Option<f32>,
    /// Scales the gradients down to this norm, taken over all of them, as `clip_grad_norm_` does.
    pub max_grad_norm: Option<f32>,
    /// FedProx's μ (Li et al. 2020): the gradients are those of the loss plus μ ⁄ 2 times the
    /// squared distance from the weights with which the fit began.
    pub proximal: f32,
    /// A label that counts for nothing, such as padding. `Mse` and `Mae` ignore none.
    pub ignore_label: Option<i32>,
    /// The output that the loss scores. `None` is the first.
    pub output: Option<String>,
    /// Patterns as for [`Graph::freeze`](crate::Graph::freeze), for this fit only.
    pub freeze: Vec<String>,
    /// Likewise for [`Graph::train_only`](crate::Graph::train_only).
    pub trainable: Vec<String>,
}

impl Default for FitOptions {
    fn default() -> Self {
        Self {
            loss: Loss::CrossEntropy,
            optimizer: Optimizer::Sgd,
            learning_rate: 0.01,
            epochs: 1,
            batch_size: 32,
            shuffle: true,
            max_steps: None,
            seed: 0,
            momentum: 0.9,
            weight_decay: None,
            max_grad_norm: None,
            proximal: 0.0,
            ignore_label: Some(-100),
            output: None,
            freeze: Vec::new(),
            trainable: Vec::new(),
        }
    }
}

impl FitOptions {
    pub(crate) fn decay(&self) -> f32 {
        self.weight_decay.unwrap_or(if self.optimizer == Optimizer::AdamW { 0.01 } else { 0.0 })
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let fault = if !self.learning_rate.is_finite() || self.learning_rate < 0.0 {
            "the learning rate must be a finite number, and not negative"
        } else if self.epochs == 0 {
            "the number of epochs must be at least 1"
        } else if self.batch_size == 0 {
            "the batch size must be at least 1"
        } else if self.max_steps == Some(0) {
            "the limit on steps must be at least 1"
        } else if !(0.0..1.0).contains(&self.momentum) {
            "the momentum must be at least 0, and below 1"
        } else if !self.decay().is_finite() || self.decay() < 0.0 {
            "the weight decay must be a finite number, and not negative"
        } else if self.max_grad_norm.is_some_and(|norm| !norm.is_finite() || norm <= 0.0) {
            "the largest gradient norm must be a finite number above 0"
        } else if !self.proximal.is_finite() || self.proximal < 0.0 {
            "the proximal coefficient must be a finite number, and not negative"
        } else {
            return Ok(());
        };
        Err(Error::InvalidOptions(fault.into()))
    }
}
