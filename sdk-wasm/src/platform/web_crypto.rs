//! Masks through WebCrypto, whose AES is many times faster than any in wasm.

use covey_shared::secagg::client::{Masking, Uploaded};
use covey_shared::secagg::{Mask, Masked};
use covey_shared::vector::{BLOCK, Segment, Vector, combine};
use js_sys::{Array, Reflect, Uint8Array};
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::JsFuture;
use web_sys::{AesCtrParams, Crypto, CryptoKey, MessageChannel, MessagePort, SubtleCrypto};
use zeroize::Zeroizing;

use crate::Error;

/// Large enough to hide the cost of a WebCrypto call, and small enough to stay in cache.
const CHUNK: usize = 256 * 1024;

pub(crate) async fn apply_masks(masking: Masking) -> Result<(Uploaded, Masked), Error> {
    // Browsers withhold WebCrypto from pages that are served without HTTPS.
    let Some(subtle) = subtle_crypto() else { return Ok(masking.finish()) };
    masking
        .finish_with(async |vector, masks| apply(&subtle, vector, masks).await)
        .await
        .map_err(|error| Error::Crypto(format!("{error:?}")))
}

fn subtle_crypto() -> Option<SubtleCrypto> {
    let crypto =
        Reflect::get(&js_sys::global(), &"crypto".into()).ok().filter(JsValue::is_object)?;
    Some(crypto.unchecked_into::<Crypto>().subtle()).filter(|subtle| subtle.is_object())
}

/// Applies all masks to one chunk before the next, so that the chunk stays in cache.
async fn apply(subtle: &SubtleCrypto, vector: &mut Vector, masks: &[Mask]) -> Result<(), JsValue> {
    let mut keys = Vec::new();
    for mask in masks {
        keys.push(import(subtle, &mask.key).await?);
    }
    let (zeros, bin) = (Uint8Array::new_with_length(CHUNK as u32), Bin::new()?);
    let mut buffer = Zeroizing::new(vec![0; CHUNK]);
    for Segment { offset, width, bytes } in vector.segments(CHUNK) {
        let counter = Uint8Array::from(((offset / BLOCK) as u128).to_be_bytes().as_slice());
        let parameters = AesCtrParams::new("AES-CTR", &counter, 32);
        let (zeros, buffer) = (zeros.subarray(0, bytes.len() as u32), &mut buffer[..bytes.len()]);
        let encrypt = |key| subtle.encrypt_with_object_and_buffer_source(&parameters, key, &zeros);
        let mut calls =
            keys.iter().map(|key| encrypt(key).map(JsFuture::from)).zip(masks).peekable();
        while let Some((call, mask)) = calls.next() {
            // Starts the next call, for hosts that encrypt on another thread while this one adds.
            calls.peek();
            let keystream = call?.await?;
            Uint8Array::new(&keystream).copy_to(buffer);
            bin.free(&keystream);
            combine(bytes, buffer, width, mask.sign);
        }
    }
    Ok(())
}

async fn import(subtle: &SubtleCrypto, key: &[u8; 16]) -> Result<CryptoKey, JsValue> {
    let (raw, usages) = (Uint8Array::from(key.as_slice()), Array::of1(&"encrypt".into()));
    let call = subtle.import_key_with_str("raw", &raw, "AES-CTR", false, &usages);
    raw.fill(0, 0, 16);
    Ok(JsFuture::from(call?).await?.unchecked_into())
}

/// Frees an `ArrayBuffer` at once, by sending it to a port that is closed.
///
/// WebCrypto returns each chunk in a new buffer. Left to Chromium's collector they all lie in fresh
/// pages, whose faults cost twice as much as everything else here. `transfer(0)` frees nothing.
struct Bin(MessagePort);

impl Bin {
    fn new() -> Result<Self, JsValue> {
        let channel = MessageChannel::new()?;
        channel.port2().close();
        Ok(Self(channel.port1()))
    }

    fn free(&self, buffer: &JsValue) {
        // If the host will not transfer it, the collector still takes it.
        let _ = self.0.post_message_with_transferable(&JsValue::NULL, &Array::of1(buffer));
    }
}

impl Drop for Bin {
    fn drop(&mut self) {
        self.0.close();
    }
}
