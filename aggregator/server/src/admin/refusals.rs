//! Turns what goes wrong in an operator's request into a refusal.

use covey_shared::{Code, Refusal};
use covey_store::StoreError;

/// Keeps the reading and writing of models off the threads that answer requests.
pub async fn compute<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> Result<T, Refusal> {
    let result = tokio::task::spawn_blocking(work).await.expect("reading a model does not panic");
    result.map_err(|error| Code::Malformed.because(format!("{error:#}")))
}

/// Unlike a client, an operator should hear of a lost race, and not simply try again.
pub fn refusal(error: StoreError) -> Refusal {
    match error {
        StoreError::Superseded => {
            Code::Conflict.because("the task was changed or deleted meanwhile; nothing was done")
        }
        error => error.into(),
    }
}
