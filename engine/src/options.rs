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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Loss {
    /// On the logits in the model's first output, with one class index a row.
    CrossEntropy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Optimizer {
    Sgd,
}

impl FromStr for Loss {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        choose("loss", name, &[("cross-entropy", Self::CrossEntropy)])
    }
}

impl FromStr for Optimizer {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        choose("optimizer", name, &[("sgd", Self::Sgd)])
    }
}

fn choose<T: Copy>(what: &str, name: &str, choices: &[(&str, T)]) -> Result<T> {
    let found = choices.iter().find(|(known, _)| *known == name);
    found.map(|&(_, choice)| choice).ok_or_else(|| {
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
    /// Decides the shuffling, alike on every platform and back end.
    pub seed: u64,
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
        }
    }
}

impl FitOptions {
    pub(crate) fn validate(&self) -> Result<()> {
        let fault = if !self.learning_rate.is_finite() || self.learning_rate < 0.0 {
            "the learning rate must be a finite number, and not negative"
        } else if self.epochs == 0 {
            "the number of epochs must be at least 1"
        } else if self.batch_size == 0 {
            "the batch size must be at least 1"
        } else if self.max_steps == Some(0) {
            "the limit on steps must be at least 1"
        } else {
            return Ok(());
        };
        Err(Error::InvalidOptions(fault.into()))
    }
}
