//! Checks Covey against the vectors in `data/`, which `reference/` made without it. Each check
//! panics at the first difference. docs/protocol.md describes the files.

mod clients;
mod messages;
mod numbers;
#[cfg(not(target_arch = "wasm32"))]
pub mod server;
#[cfg(target_arch = "wasm32")]
mod wasm;

use std::convert::Infallible;

pub use clients::check_clients;
pub use messages::{check_messages, check_refusals};
pub use numbers::{check_masks, check_updates, check_weights};
use rand::rand_core::{TryCryptoRng, TryRng, utils};
use serde_json::Value;
#[cfg(target_arch = "wasm32")]
use wasm::Error;

pub const COHORTS: &str = include_str!("../data/cohorts.json");
pub const MESSAGES: &str = include_str!("../data/messages.json");
pub const REFUSED: &str = include_str!("../data/refused.json");
pub const WEIGHTS: &str = include_str!("../data/weights.json");

pub fn parse(file: &str) -> Vec<Value> {
    let vectors: Vec<Value> = serde_json::from_str(file).unwrap();
    assert!(!vectors.is_empty());
    vectors
}

pub fn bytes(hex: &Value) -> Vec<u8> {
    hex::decode(hex.as_str().unwrap()).unwrap()
}

fn array<const N: usize>(hex: &Value) -> [u8; N] {
    bytes(hex).try_into().unwrap()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn count(value: &Value) -> u32 {
    value.as_u64().unwrap().try_into().unwrap()
}

fn integers(value: &Value) -> Vec<i64> {
    list(value).iter().map(|lane| lane.as_i64().unwrap()).collect()
}

/// Stands in for the system's generator, and gives these bytes.
struct Script<I>(I);

impl<I: Iterator<Item = u8>> TryRng for Script<I> {
    type Error = Infallible;

    fn try_next_u32(&mut self) -> Result<u32, Infallible> {
        utils::next_word_via_fill(self)
    }

    fn try_next_u64(&mut self) -> Result<u64, Infallible> {
        utils::next_word_via_fill(self)
    }

    fn try_fill_bytes(&mut self, target: &mut [u8]) -> Result<(), Infallible> {
        target.fill_with(|| self.0.next().expect("the vector has no more secrets"));
        Ok(())
    }
}

impl<I: Iterator<Item = u8>> TryCryptoRng for Script<I> {}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::task::{Context, Waker};

    #[test]
    fn masks() {
        super::check_masks();
    }

    #[test]
    fn updates() {
        super::check_updates();
    }

    #[test]
    fn weights() {
        super::check_weights();
    }

    #[test]
    fn messages() {
        super::check_messages();
    }

    #[test]
    fn refusals() {
        super::check_refusals();
    }

    #[test]
    fn clients() {
        let check =
            pin!(super::check_clients(async |_| Vec::new(), async |masking| masking.finish()));
        assert!(check.poll(&mut Context::from_waker(Waker::noop())).is_ready());
    }
}
