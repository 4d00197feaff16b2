//! A JavaScript host: a worker in a browser, or Node.

use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use reqwest::Url;

pub(crate) use super::poll_slot::PollSlot;
pub(crate) use super::web_crypto::{agree, apply_masks, hash};
use crate::Error;

/// Gives a bearer token: before the first request, and again when the server rejects the last.
pub type TokenSource = Box<dyn Fn() -> LocalBoxFuture<'static, Result<String, Error>>>;

/// The HTTP client to use for this server.
pub fn http_client(_server: &Url) -> reqwest::Result<reqwest::Client> {
    reqwest::Client::builder().build()
}

pub(crate) async fn sleep(duration: Duration) {
    // setTimeout fires at once when given more than it can hold.
    let millis = duration.as_millis().min(i32::MAX as u128) as u32;
    gloo_timers::future::TimeoutFuture::new(millis).await;
}

/// Goes through the event loop, so that messages and replies are delivered.
pub(crate) async fn yield_now() {
    sleep(Duration::ZERO).await;
}
