//! The bodies that an aggregator and a helper send each other. Terms are JSON, and a list is its
//! parts back to back.

use covey_shared::batch::{Part, Terms};
use covey_shared::{Code, Refusal};

/// For terms, signed or not, and for a refusal.
pub const MAX_JSON_BYTES: usize = 8 * 1024;
/// The most parts that one request may have verified.
pub const MAX_VERIFIED: usize = 10_000;

pub fn write_json(value: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("terms are plain data")
}

pub fn read_terms(bytes: &[u8]) -> Result<Terms, Refusal> {
    let malformed =
        |error| Code::Malformed.because(format!("these are not a batch's terms: {error}"));
    serde_json::from_slice(bytes).map_err(malformed)
}

pub fn write_parts(parts: &[Part]) -> Vec<u8> {
    parts.iter().map(Part::to_bytes).collect::<Vec<_>>().into_flattened()
}

pub fn read_parts(bytes: &[u8]) -> Result<Vec<Part>, Refusal> {
    let malformed =
        || Code::Malformed.because(format!("a list has {} bytes for each report", Part::LEN));
    let mut parts = Vec::with_capacity(bytes.len() / Part::LEN);
    for part in bytes.chunks(Part::LEN) {
        parts.push(Part::from_bytes(part).ok_or_else(malformed)?);
    }
    Ok(parts)
}
