//! What differs between a native program, a JavaScript host and a simulation: HTTP, the clock,
//! cryptography and storage.

#[cfg_attr(target_arch = "wasm32", path = "web_device_state.rs")]
mod device_state;
mod interface;
#[cfg(target_arch = "wasm32")]
pub mod js;
#[cfg_attr(not(target_arch = "wasm32"), path = "no_page.rs")]
mod page;
#[cfg(target_arch = "wasm32")]
mod poll_slot;
#[cfg_attr(target_arch = "wasm32", path = "web.rs")]
#[cfg_attr(not(target_arch = "wasm32"), path = "native.rs")]
mod system;
mod url;
#[cfg(target_arch = "wasm32")]
mod web_crypto;
#[cfg(target_arch = "wasm32")]
mod web_query;
#[cfg(target_arch = "wasm32")]
mod web_url;

pub use device_state::DeviceState;
pub use interface::{
    Boxed, Incoming, MaybeSend, Outgoing, Platform, SendError, TokenSource, fast_rng, fixed_token,
    within,
};
pub(crate) use interface::{Entered, UNSENT, secure_rng};
pub use page::Eligibility;
pub use system::System;
pub(crate) use system::{PollSlot, json_strings, read_date, read_query};
#[cfg(not(target_arch = "wasm32"))]
pub use system::{http_builder, http_builder_for, http_client, read_authorities, trust_only};
pub use url::{Url, is_local, parse_server, route};
pub(crate) use url::{origin_of, with_query};
