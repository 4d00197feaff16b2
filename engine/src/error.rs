//! The ways in which the engine fails.

use std::pin::Pin;

/// A failure. Each variant holds its cause, which `Display` makes into a sentence.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The file is corrupt, past a limit, or would not train as it does in PyTorch.
    #[error("The model cannot be used: {0}.")]
    InvalidModel(String),
    /// Holds the names of the operators.
    #[error("The model uses operators that Covey does not support: {0}.")]
    UnsupportedOperator(String),
    #[error("The data does not fit the model: {0}.")]
    InvalidData(String),
    #[error("The options are not valid: {0}.")]
    InvalidOptions(String),
    /// There is no such device, or the work does not fit in its memory.
    #[error("The back end cannot be used: {0}.")]
    BackendUnavailable(String),
    /// The GPU failed or computes wrongly, and the weights on it are gone.
    #[error("The GPU failed: {0}.")]
    DeviceLost(String),
    /// A page could not fetch the code of the WebGPU back end.
    #[error("The code for WebGPU did not load.")]
    NotLoaded,
}

impl From<wasm_split_helpers::SplitLoaderError> for Error {
    fn from(_: wasm_split_helpers::SplitLoaderError) -> Self {
        Self::NotLoaded
    }
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// A result to come, whose code its holder does not name. In a browser nothing crosses threads.
#[cfg(target_arch = "wasm32")]
pub(crate) type Pending<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + 'a>>;
#[cfg(not(target_arch = "wasm32"))]
pub(crate) type Pending<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

/// Makes an [`Error::InvalidModel`] from a format string.
macro_rules! invalid {
    ($($text:tt)*) => { $crate::error::Error::InvalidModel(format!($($text)*)) };
}

/// Returns an [`Error::InvalidModel`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($text:tt)*) => {
        if !$condition {
            return Err($crate::error::invalid!($($text)*));
        }
    };
}

pub(crate) use {ensure, invalid};
