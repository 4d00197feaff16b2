//! What a client and a helper read in the protocol with a helper. The seeds are its test vectors.

use std::sync::LazyLock;

use covey_helper::messages::{read_parts, read_terms, write_json, write_parts};
use covey_shared::batch::{BatchKey, Expected, Part, SigningKey, Terms};
use covey_shared::encoding::Contribution;
use covey_shared::vector::Vector;
use covey_shared::wire::Reply;
use covey_vectors::{BATCHES, MISMATCHES, batches, bytes, parse};
use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::Value;

use crate::Target;
use crate::protocol::fields;

pub const OFFER: Target =
    Target { name: "offer", run: offer, seeds: || fields(&[BATCHES, MISMATCHES], "reply") };
pub const HELPER: Target = Target { name: "helper", run: helper, seeds: requests };

/// Larger vectors would only slow the search.
const MOST_BYTES: usize = 1 << 16;

/// They all have the same two keys.
static CASES: LazyLock<Vec<Value>> = LazyLock::new(|| parse(BATCHES));

fn batch_key() -> BatchKey {
    BatchKey::from_bytes(&bytes(&CASES[0]["batch_key"])).unwrap()
}

/// A helper signs the offer whatever it says, since no search would get past the signature. A report
/// that a client then makes must be within the bound, and must open.
fn offer(body: &[u8]) -> bool {
    let Ok(Reply::Offer(signed, accepts)) = Reply::decode(body) else { return false };
    let (signing, key) = (SigningKey::from_bytes(&bytes(&CASES[0]["signing_key"])), batch_key());
    let terms = Terms { binding: accepts.binding(), ..signed.terms };
    let signed = signing.unwrap().sign(terms.clone(), key.public());
    let Some(&plan) = accepts.plans.first() else { return false };
    let (Terms { helper, origin, task, layout, .. }, kind) = (&terms, accepts.kind);
    let expected = Expected { helper: *helper, origin, task, kind, version: accepts.newest, plan };
    let Ok(checked) = expected.check(&signed, &accepts) else { return false };
    if layout.bytes() > MOST_BYTES {
        return true;
    }

    let rng = &mut StdRng::seed_from_u64(1);
    let length = accepts.encoding.map_or(0, |encoding| encoding.parameters().min(1_000));
    let update = Contribution::new(vec![0.5; length], 7, None, Some(1.0), Some(1.0)).unwrap();
    let input = match accepts.encoding.filter(|encoding| encoding.suits(&update)) {
        Some(encoding) => encoding.encode(&update, terms.max_reports, rng),
        None => Vector::zeros(*layout),
    };
    if terms.sigma > 0 {
        let squares = input.values().chain(input.totals()).map(|lane| i128::from(lane).pow(2));
        assert!(squares.sum::<i128>() <= i128::from(terms.bound).pow(2), "a report is over B");
    }
    let (nonce, sealed, mask) = checked.seal(input.layout(), rng).unwrap();
    let part = Part::new(nonce, sealed, *layout, &mask.applied_to(input).into_bytes()).unwrap();
    assert_eq!(key.open(terms.digest(), *layout, &part).unwrap().key, mask.key);
    true
}

fn honest_parts(case: &Value) -> Vec<Vec<u8>> {
    case["reports"].as_array().unwrap().iter().map(|report| bytes(&report["part"])).collect()
}

fn requests() -> Vec<Vec<u8>> {
    let request = |case| {
        [write_json(&batches::offer(case).0.terms), vec![0], honest_parts(case).concat()].concat()
    };
    CASES.iter().map(request).collect()
}

/// Terms in JSON, a zero byte, and a list. Accepted means that every part opens.
fn helper(input: &[u8]) -> bool {
    let mut halves = input.splitn(2, |&byte| byte == 0);
    let (Some(json), Some(list)) = (halves.next(), halves.next()) else { return false };
    let (Ok(terms), Ok(parts)) = (read_terms(json), read_parts(list)) else { return false };
    assert_eq!(read_terms(&write_json(&terms)).as_ref(), Ok(&terms));
    assert_eq!(write_parts(&parts), list);
    if terms.validate().is_err() {
        return false;
    }
    let (key, digest) = (batch_key(), terms.digest());
    let case = CASES.iter().find(|case| case["terms"] == digest.to_string());
    let honest = case.map_or(Vec::new(), honest_parts);
    parts.iter().all(|part| {
        let opens = key.open(digest, terms.layout, part).is_some();
        assert_eq!(opens, honest.contains(&part.to_bytes().into()), "only what was sealed opens");
        opens
    })
}
