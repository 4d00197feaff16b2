//! How a call to a helper fails, which tells an aggregator whether to keep a batch's reports.

use covey_shared::{Code, Refusal};
use covey_store::StoreError;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HelperError {
    /// Time or an operator can mend it. That holds for a wrong token and a full quota too.
    #[error("the helper is unavailable: {0}")]
    Away(String),
    /// The helper will not open these terms, or can never release this batch with these reports.
    #[error("the helper refused: {0}")]
    Refused(String),
}

impl HelperError {
    /// Any other code could come from a proxy, or from another server at the helper's address.
    const FINAL: [Code; 3] = [Code::Conflict, Code::Late, Code::ForbiddenOrigin];

    pub(crate) fn new(code: &str, message: String) -> Self {
        match Self::FINAL.iter().any(|each| each.as_str() == code) {
            true => Self::Refused(message),
            false => Self::Away(message),
        }
    }
}

impl From<Refusal> for HelperError {
    fn from(Refusal { code, message }: Refusal) -> Self {
        Self::new(code.as_str(), message)
    }
}

/// The details may name paths, so they go to the log and not to the aggregator.
pub(crate) fn failing(error: StoreError) -> Refusal {
    tracing::error!("{error}");
    Code::Unavailable.because("the helper's storage is failing; its log has the cause")
}
