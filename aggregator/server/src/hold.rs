//! Long polls: holds a request until its state machine has an answer or has changed.

use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use covey_rounds::Response;
use covey_shared::Refusal;
use covey_shared::wire::Reply;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

/// A reply that has only changed waits this long, or each arrival would cost a poll of all the others.
const LEAST_HOLD: Duration = Duration::from_secs(1);

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics while it holds a lock")
}

/// Asks until there is an answer, the reply changes, or `limit` passes. `listen` is called before
/// each question, so no change goes unnoticed in between.
pub async fn hold(
    limit: Duration,
    listen: impl Fn() -> watch::Receiver<()>,
    ask: impl Fn() -> Result<Response, Refusal>,
) -> Result<Reply, Refusal> {
    let began = Instant::now();
    let (mut until, mut first, mut expired) = (began + limit, None, limit.is_zero());
    loop {
        let mut changes = listen();
        match ask()? {
            Response::Hold(reply) if !expired => {
                if *first.get_or_insert_with(|| reply.clone()) != reply {
                    until = until.min(began + LEAST_HOLD);
                }
            }
            Response::Hold(reply) | Response::Now(reply) => return Ok(reply),
        }
        expired = timeout_at(until, changes.changed()).await.is_err() || Instant::now() >= until;
    }
}
