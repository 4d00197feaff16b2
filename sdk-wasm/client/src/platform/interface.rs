//! All that a session asks of the world, apart from storage.

#[cfg(not(target_arch = "wasm32"))]
pub use std::marker::Send as MaybeSend;
use std::pin::pin;
use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;
use covey_shared::Digest;
use covey_shared::policy::Shortfall;
use covey_shared::secagg::client::{Masking, Uploaded};
use covey_shared::secagg::{Agreements, Mask, Masked, SharedSecret};
use covey_shared::vector::Vector;
use covey_shared::wire::VIA_HEADER;
#[cfg(not(target_arch = "wasm32"))]
pub use futures_util::future::BoxFuture as Boxed;
#[cfg(target_arch = "wasm32")]
pub use futures_util::future::LocalBoxFuture as Boxed;
use futures_util::future::{Either, select};
use rand::rand_core::UnwrapErr;
use rand::rngs::{StdRng, SysRng};
use rand::{CryptoRng, SeedableRng, TryCryptoRng, TryRng};
use web_time::Instant;

use super::url::Url;
use crate::error::Error;

/// A native session may move between threads. One in JavaScript holds promises, and cannot.
#[cfg(target_arch = "wasm32")]
pub trait MaybeSend {}
#[cfg(target_arch = "wasm32")]
impl<T> MaybeSend for T {}

/// What a function with `#[wasm_split]` gives for work that is async itself. It is boxed, so that a
/// page polls and drops it without the code of its part.
pub(crate) type Entered<'a, T> = Result<Boxed<'a, Result<T, Error>>, Error>;

/// In the device's state, the start of the kind of a note that holds a report.
pub(crate) const UNSENT: &str = "unsent-";

/// Gives a bearer token: before the first request, and again when the server rejects the last.
pub type TokenSource = Box<dyn Fn() -> Boxed<'static, Result<String, Error>> + Send + Sync>;

pub fn fixed_token(token: String) -> TokenSource {
    Box::new(move || Box::pin(std::future::ready(Ok(token.trim().into()))))
}

/// One request. No redirect is followed, but for that of a download in a browser.
#[derive(Clone)]
pub struct Outgoing {
    pub url: Url,
    /// Makes it a POST.
    pub body: Option<Bytes>,
    pub token: Option<String>,
    pub timeout: Duration,
    /// Makes it a download, which fails after this long without a byte.
    pub silence: Option<Duration>,
}

pub(super) const HEADERS: [&str; 4] = ["retry-after", VIA_HEADER, "date", "location"];

pub struct Incoming {
    /// 0 for a redirect that a browser hides.
    pub status: u16,
    /// `Retry-After`, the node to go by, `Date` and `Location`.
    pub headers: [Option<String>; HEADERS.len()],
    pub body: Bytes,
}

pub enum SendError {
    /// It is no value for a header.
    Token,
    Network(String),
}

/// A page has one spelling, so its platform needs no entry for it.
#[cfg(target_arch = "wasm32")]
impl dyn Platform {
    pub(crate) fn consent(&self, shortfall: &Shortfall) -> String {
        shortfall.page_line()
    }
}

/// A client does no I/O but through this and its storage. Each future may be dropped at any await.
pub trait Platform: Send + Sync + 'static {
    /// Makes one attempt at a request.
    fn send(&self, request: Outgoing) -> Boxed<'_, Result<Incoming, SendError>>;

    /// Whether the device knows that it has no network.
    fn is_offline(&self) -> bool {
        false
    }

    /// How this platform's user accepts what the policy refused.
    #[cfg(not(target_arch = "wasm32"))]
    fn consent(&self, shortfall: &Shortfall) -> String {
        shortfall.flags()
    }

    /// The time since some fixed moment.
    fn now(&self) -> Duration {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        START.elapsed()
    }

    /// Even with no duration, this gives other work its turn.
    fn sleep(&self, duration: Duration) -> Boxed<'_, ()>;

    /// The source of every secret. Only a simulation may put another in place of the system's.
    fn random(&self, bytes: &mut [u8]) -> Result<(), Error> {
        SysRng.try_fill_bytes(bytes).map_err(|error| Error::Crypto(error.to_string()))
    }

    fn hash<'a>(&'a self, bytes: &'a [u8]) -> Boxed<'a, Digest> {
        Box::pin(async { Digest::of(bytes) })
    }

    /// Giving none leaves them to the protocol's own code.
    fn agree(&self, _: Agreements) -> Boxed<'_, Vec<SharedSecret>> {
        Box::pin(async { Vec::new() })
    }

    fn apply_masks(&self, masking: Masking) -> Boxed<'_, Result<(Uploaded, Masked), Error>> {
        Box::pin(async { Ok(masking.finish()) })
    }

    /// The one mask of a report.
    fn apply_mask(&self, vector: Vector, mask: Mask) -> Boxed<'_, Result<Vector, Error>> {
        Box::pin(async move { Ok(mask.applied_to(vector)) })
    }
}

struct Generator<'a>(&'a dyn Platform);

impl TryRng for Generator<'_> {
    type Error = Error;

    fn try_next_u32(&mut self) -> Result<u32, Error> {
        self.try_next_u64().map(|word| word as u32)
    }

    fn try_next_u64(&mut self) -> Result<u64, Error> {
        let mut bytes = [0; 8];
        self.0.random(&mut bytes).map(|()| u64::from_le_bytes(bytes))
    }

    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Error> {
        self.0.random(bytes)
    }
}

impl TryCryptoRng for Generator<'_> {}

/// For keys and tickets. It panics if the generator fails, so a session first checks that it works.
pub(crate) fn secure_rng(platform: &dyn Platform) -> impl CryptoRng {
    UnwrapErr(Generator(platform))
}

/// ChaCha12, seeded by the platform, for noise, rounding and jitter. Keys do not come from it.
pub fn fast_rng(platform: &dyn Platform) -> Result<StdRng, Error> {
    StdRng::try_from_rng(&mut Generator(platform))
}

/// `None` if the limit passes first.
pub async fn within<T>(
    platform: &dyn Platform,
    limit: Option<Duration>,
    work: impl Future<Output = T>,
) -> Option<T> {
    let Some(limit) = limit else { return Some(work.await) };
    match select(pin!(work), platform.sleep(limit)).await {
        Either::Left((done, _)) => Some(done),
        Either::Right(_) => None,
    }
}
