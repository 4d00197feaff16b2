//! The values that go into text columns: times, JSON and random names.

use rand::RngExt;
use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::{StoreError, damaged};

/// The time in RFC 3339.
pub fn timestamp() -> String {
    humantime::format_rfc3339_millis(std::time::SystemTime::now()).to_string()
}

pub fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("what is stored is plain data")
}

pub fn from_json<T: DeserializeOwned>(text: &str) -> Result<T, StoreError> {
    serde_json::from_str(text).map_err(damaged)
}

/// 128 bits from the system's generator, in hex.
pub fn random_name() -> String {
    hex::encode(UnwrapErr(SysRng).random::<[u8; 16]>())
}
