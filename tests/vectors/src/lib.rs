//! Checks Covey against the vectors in `data/`, which `reference/` made without it. Each check
//! panics at the first difference. docs/protocol.md and docs/helper-protocol.md describe the files.

pub mod batches;
mod clients;
mod evaluation;
mod messages;
mod noise;
mod numbers;
mod reports;
mod script;
#[cfg(not(target_arch = "wasm32"))]
pub mod server;
mod tables;
#[cfg(target_arch = "wasm32")]
mod wasm;
mod windows;

pub use clients::check_clients;
use covey_shared::vector::Vector;
use covey_shared::{Digest, ModelInfo};
pub use evaluation::check_evaluations;
pub use messages::{check_messages, check_refusals};
pub use noise::{check_costs, check_noised};
pub use numbers::{check_masks, check_updates, check_weights};
pub use reports::check_reports;
use serde_json::Value;
pub use tables::{check_manifests, check_rows};
#[cfg(target_arch = "wasm32")]
use wasm::Error;
pub use windows::check_windows;

pub const BATCHES: &str = include_str!("../data/batches.json");
pub const COHORTS: &str = include_str!("../data/cohorts.json");
pub const MESSAGES: &str = include_str!("../data/messages.json");
pub const MISMATCHES: &str = include_str!("../data/mismatches.json");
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

fn real(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn floats(value: &Value) -> Vec<f32> {
    list(value).iter().map(|each| real(each) as f32).collect()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn digest(hex: &Value) -> Digest {
    Digest(array(hex))
}

/// Only an evaluation's binding covers `data`, so the other vectors have none.
fn model(case: &Value) -> ModelInfo {
    let optional = |name| case[name].is_string().then(|| digest(&case[name]));
    ModelInfo {
        version: count(&case["version"]),
        graph: digest(&case["graph"]),
        weights: digest(&case["weights"]),
        data: optional("data").unwrap_or(Digest([0; 32])),
        quantized: false,
        tables: optional("tables"),
    }
}

fn assert_lanes(input: &Vector, case: &Value) {
    assert_eq!(Vec::from_iter(input.values()), integers(&case["values"]), "{}", case["name"]);
    assert_eq!(Vec::from_iter(input.totals()), integers(&case["totals"]), "{}", case["name"]);
}

/// Platforms' logarithms and roots differ in the last bits.
fn assert_close(found: f64, expected: &Value, case: &Value) {
    let error = (found / real(expected) - 1.0).abs();
    assert!(error < 1e-12, "{found} is not {expected} in {}", case["name"]);
}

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
    fn windows() {
        super::check_windows();
    }

    #[test]
    fn manifests() {
        super::check_manifests();
    }

    #[test]
    fn rows() {
        super::check_rows();
    }

    #[test]
    fn noised() {
        super::check_noised();
    }

    #[test]
    fn costs() {
        super::check_costs();
    }

    #[test]
    fn evaluations() {
        super::check_evaluations();
    }

    #[test]
    fn reports() {
        super::check_reports();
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
    fn plans() {
        super::batches::check_plans();
    }

    #[test]
    fn mismatches() {
        super::batches::check_mismatches();
    }

    #[test]
    fn submissions() {
        let check =
            pin!(super::batches::check_submissions(async |input, mask| mask.applied_to(input)));
        assert!(check.poll(&mut Context::from_waker(Waker::noop())).is_ready());
    }

    #[test]
    fn helper() {
        super::batches::check_helper();
    }

    #[test]
    fn clients() {
        let check =
            pin!(super::check_clients(async |_| Vec::new(), async |masking| masking.finish()));
        assert!(check.poll(&mut Context::from_waker(Waker::noop())).is_ready());
    }

    #[test]
    fn clients_that_agree_ahead() {
        let agree = async |agreements: covey_shared::secagg::Agreements| {
            let count = agreements.others.len();
            let agreed = agreements.finish();
            assert_eq!(agreed.len(), count);
            agreed
        };
        let check = pin!(super::check_clients(agree, async |masking| masking.finish()));
        assert!(check.poll(&mut Context::from_waker(Waker::noop())).is_ready());
    }
}
