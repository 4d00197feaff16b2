//! The ways in which reading data or running a model fails, each with a stable code.

use covey_engine::Error as EngineError;
use covey_shared::encoding::ContributionError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Engine(#[from] EngineError),
    #[error("{}", ContributionError::NotFinite)]
    Diverged,
    /// A result of the model that no learning rate would mend.
    #[error(
        "{0} has NaN or infinity; look for inputs or weights that are too large, and in the model \
         for a logarithm of 0, a division by 0, a softmax whose values are all masked, or a computed \
         index that is out of range"
    )]
    NotFinite(String),
    #[error("{0}")]
    InvalidOptions(String),
    /// A file, rows or images cannot be read as the task's `[data]` says.
    #[error("{0}")]
    Data(String),
}

impl Error {
    pub fn code(&self) -> &'static str {
        match self {
            Self::Engine(EngineError::InvalidModel(_)) => "invalid-model",
            Self::Engine(EngineError::UnsupportedOperator(_)) => "unsupported-operator",
            Self::Engine(EngineError::InvalidData(_)) | Self::Data(_) => "invalid-data",
            Self::Engine(EngineError::InvalidOptions(_)) | Self::InvalidOptions(_) => {
                "invalid-options"
            }
            Self::Engine(EngineError::BackendUnavailable(_)) => "backend-unavailable",
            Self::Engine(EngineError::DeviceLost(_)) => "device-lost",
            Self::Engine(EngineError::NotLoaded) => "load",
            Self::Diverged | Self::NotFinite(_) => "diverged",
        }
    }
}
