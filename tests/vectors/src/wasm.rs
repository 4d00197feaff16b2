//! The checks as a wasm module, for tests/vectors.full.test.mjs.

#[path = "../../../sdk-wasm/client/src/platform/web_crypto.rs"]
mod web_crypto;

use covey_shared::Digest;
use covey_shared::secagg::{Agreements, Mask};
use covey_shared::vector::{Layout, Sign, Vector, Width};
use wasm_bindgen::prelude::*;

use crate::batches;

/// Stands in for the SDK's, so that the module holds no more of the SDK than its cryptography.
pub enum Error {
    Crypto(String),
}

#[wasm_bindgen(start)]
fn report_panics() {
    std::panic::set_hook(Box::new(|panic| wasm_bindgen::throw_str(&panic.to_string())));
}

#[wasm_bindgen(js_name = checkInRust)]
pub async fn check_in_rust() {
    crate::check_masks();
    crate::check_updates();
    crate::check_weights();
    crate::check_windows();
    crate::check_manifests();
    crate::check_rows();
    crate::check_noised();
    crate::check_costs();
    crate::check_evaluations();
    crate::check_reports();
    crate::check_messages();
    crate::check_refusals();
    batches::check_plans();
    batches::check_mismatches();
    batches::check_submissions(async |input, mask| mask.applied_to(input)).await;
    crate::check_clients(async |_| Vec::new(), async |masking| masking.finish()).await;
}

#[wasm_bindgen(js_name = checkThroughWebCrypto)]
pub async fn check_through_web_crypto() {
    let apply_masks = async |masking| {
        let masked = web_crypto::apply_masks(masking).await;
        masked.unwrap_or_else(|Error::Crypto(cause)| panic!("{cause}"))
    };
    let agree = async |agreements: Agreements| {
        let count = agreements.others.len();
        let agreed = web_crypto::agree(agreements).await;
        assert_eq!(agreed.len(), count, "WebCrypto left key agreements to the wasm");
        agreed
    };
    crate::check_clients(agree, apply_masks).await;
    batches::check_submissions(async |input, mask| {
        let masked = web_crypto::apply_mask(input, mask).await;
        masked.unwrap_or_else(|Error::Crypto(cause)| panic!("{cause}"))
    })
    .await;
    let layout = Layout { width: Width::Bits32, values: 70_001, totals: 3 };
    let mask = || Mask { key: [7; 16].into(), sign: Sign::Plus };
    let masked = web_crypto::apply_mask(Vector::zeros(layout), mask()).await;
    let portable = mask().applied_to(Vector::zeros(layout)).into_bytes();
    assert!(masked.is_ok_and(|masked| masked.into_bytes() == portable));
    assert_eq!(web_crypto::hash(b"abc").await, Digest::of(b"abc"));
}
