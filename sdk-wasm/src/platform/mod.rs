//! What differs between a native program and a JavaScript host: timers, HTTP, cryptography, the page.

#[cfg_attr(target_arch = "wasm32", path = "web_device_state.rs")]
mod device_state;
#[cfg_attr(target_arch = "wasm32", path = "web.rs")]
#[cfg_attr(not(target_arch = "wasm32"), path = "native.rs")]
mod host;
#[cfg_attr(not(target_arch = "wasm32"), path = "no_page.rs")]
mod page;
#[cfg(target_arch = "wasm32")]
mod poll_slot;
#[cfg(target_arch = "wasm32")]
mod web_crypto;
#[cfg(target_arch = "wasm32")]
mod web_url;

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use covey_shared::wire::VIA_HEADER;
pub use device_state::DeviceState;
use futures_util::future::{Either, select};
pub(crate) use host::{Http, PollSlot, agree, apply_masks, hash, sleep, yield_now};
pub use host::{TokenSource, Url};
#[cfg(not(target_arch = "wasm32"))]
pub use host::{http_builder, http_client, trust_only};
pub(crate) use page::{Cache, Eligibility, StatisticsEncoder, is_offline};
use rand::SeedableRng;
use rand::rngs::{StdRng, SysRng};

use crate::Error;

/// One request. No redirect is followed, but for that of a download in a browser.
#[derive(Clone)]
pub(crate) struct Outgoing {
    pub url: Url,
    /// Makes it a POST.
    pub body: Option<Bytes>,
    pub token: Option<String>,
    pub timeout: Duration,
    /// Makes it a download, which fails after this long without a byte.
    pub silence: Option<Duration>,
}

const HEADERS: [&str; 3] = ["retry-after", VIA_HEADER, "location"];

pub(crate) struct Incoming {
    /// 0 for a redirect that a browser hides.
    pub status: u16,
    /// `Retry-After`, the node to go by, and `Location`.
    pub headers: [Option<String>; HEADERS.len()],
    pub body: Bytes,
}

pub(crate) enum SendError {
    /// It is no value for a header.
    Token,
    Network(String),
}

/// ChaCha12, seeded by the system's generator, for noise, rounding and jitter. Keys do not come from it.
pub(crate) fn fast_rng() -> Result<StdRng, Error> {
    StdRng::try_from_rng(&mut SysRng).map_err(|error| Error::Crypto(error.to_string()))
}

/// `None` if the limit passes first.
pub(crate) async fn within<T>(limit: Option<Duration>, work: impl Future<Output = T>) -> Option<T> {
    let Some(limit) = limit else { return Some(work.await) };
    match select(pin!(work), pin!(sleep(limit))).await {
        Either::Left((done, _)) => Some(done),
        Either::Right(_) => None,
    }
}
