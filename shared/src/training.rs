//! How a client trains: the task file's `[train]`, which travels in every plan.

use serde::{Deserialize, Serialize};

use crate::Digest;
use crate::ids::doubles;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[serde(untagged, deny_unknown_fields, expecting = "expected a name, or { output = \"NAME\" }")]
pub enum Loss {
    Named(String),
    /// The graph computes it, as this output.
    Output {
        output: String,
    },
}

/// The engine knows which losses and optimizers exist, and checks their names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[serde(default)]
pub struct Training {
    pub loss: Loss,
    /// The output that a named loss scores. `None`: the first.
    pub output: Option<String>,
    pub ignore_label: i32,
    pub optimizer: String,
    pub learning_rate: f64,
    pub momentum: f64,
    /// `None`: PyTorch's default for the optimizer.
    pub weight_decay: Option<f64>,
    pub max_grad_norm: Option<f64>,
    /// FedProx's μ.
    pub proximal: f64,
    /// FedNova: whether a client divides its update by its steps.
    pub normalize_steps: bool,
    pub epochs: u32,
    pub batch_size: u32,
    pub shuffle: bool,
    pub max_steps: Option<u32>,
    /// Not in a plan: a task's graph comes with these parameters frozen already.
    pub freeze: Vec<String>,
    /// Likewise: with any patterns here, all other parameters are frozen.
    pub trainable: Vec<String>,
    /// Likewise, the graph marks these as trained and kept on the device.
    pub local: Vec<String>,
}

impl Training {
    /// The hash of the settings that a plan carries.
    pub(crate) fn digest(&self) -> Digest {
        // Every field is named, so that a new one cannot be forgotten here.
        let Self {
            ref loss,
            ref output,
            ignore_label,
            ref optimizer,
            learning_rate,
            momentum,
            weight_decay,
            max_grad_norm,
            proximal,
            normalize_steps,
            epochs,
            batch_size,
            shuffle,
            max_steps,
            freeze: _,
            trainable: _,
            local: _,
        } = *self;
        let (Loss::Named(name) | Loss::Output { output: name }) = loss;
        let numbers = [
            matches!(loss, Loss::Output { .. }).into(),
            output.is_some().into(),
            ignore_label.into(),
            learning_rate,
            momentum,
            epochs.into(),
            batch_size.into(),
            shuffle.into(),
            proximal,
            normalize_steps.into(),
        ];
        // A message leaves out a field that equals its default, so −0 arrives as 0.
        let numbers = numbers.map(|number: f64| number + 0.0);
        Digest::of_parts(
            "covey training",
            &[
                name.as_bytes(),
                output.as_deref().unwrap_or("").as_bytes(),
                optimizer.as_bytes(),
                &doubles(Some(numbers)),
                &doubles(weight_decay.map(|decay| [decay])),
                &doubles(max_grad_norm.map(|norm| [norm])),
                &doubles(max_steps.map(|steps| [steps.into()])),
            ],
        )
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("JSON has a form for each setting")
    }

    pub fn from_json(json: &str) -> serde_json::Result<Self> {
        serde_json::from_slice(json.as_bytes())
    }
}

impl Default for Training {
    fn default() -> Self {
        Self {
            loss: Loss::Named("cross-entropy".into()),
            output: None,
            ignore_label: -100,
            optimizer: "sgd".into(),
            learning_rate: 0.01,
            momentum: 0.9,
            weight_decay: None,
            max_grad_norm: None,
            proximal: 0.0,
            normalize_steps: false,
            epochs: 1,
            batch_size: 32,
            shuffle: true,
            max_steps: None,
            freeze: Vec::new(),
            trainable: Vec::new(),
            local: Vec::new(),
        }
    }
}
