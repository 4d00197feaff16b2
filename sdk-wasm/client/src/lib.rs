//! Covey's client: takes part in a task's sums under masks, natively or in a JavaScript host.
//!
//! A [`Client`] runs a [`Job`] on a [`Platform`]. It has no engine, and reaches one through a
//! [`Trainer`].

mod cache;
mod client;
mod context;
mod download;
mod error;
mod job;
mod lock;
pub mod platform;
mod progress;
mod session;
mod transport;

pub use cache::CacheStore;
pub use client::{Client, ClientOptions};
pub use context::Context;
pub use download::{Downloader, Tables, Version};
pub use error::{CALLBACK, Error};
pub use futures_util::future::{AbortHandle, AbortRegistration};
pub use job::{Destination, Draw, Input, Job, LOCAL_RECORD, Trainer, Update, Work};
pub use lock::lock;
pub use platform::{Boxed, DeviceState, Platform, TokenSource, fixed_token, is_local};
pub use progress::{Preview, Progress, Reporter};
pub use session::{SessionOptions, SessionResult};
