//! Masks, key agreement and hashes through WebCrypto, which is several times faster than wasm.

use covey_shared::Digest;
use covey_shared::secagg::client::{Masking, Uploaded};
use covey_shared::secagg::{Agreements, Mask, Masked, SharedSecret};
use covey_shared::vector::{BLOCK, Vector};
use js_sys::{Array, Object, Promise, Reflect, Uint8Array};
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

pub(crate) async fn apply_mask(mut vector: Vector, mask: Mask) -> Result<Vector, Error> {
    let Some(subtle) = subtle_crypto() else { return Ok(mask.applied_to(vector)) };
    let applied = apply(&subtle, &mut vector, &[mask]).await;
    applied.map(|()| vector).map_err(|error| Error::Crypto(format!("{error:?}")))
}

pub(crate) async fn hash(bytes: &[u8]) -> Digest {
    let hashed = async {
        let call = subtle_crypto()?.digest_with_str_and_u8_array("SHA-256", bytes).ok()?;
        Uint8Array::new(&JsFuture::from(call).await.ok()?).to_vec().try_into().ok()
    };
    hashed.await.map_or_else(|| Digest::of(bytes), Digest)
}

/// Gives none if WebCrypto is missing or fails, which leaves them to the wasm.
pub(crate) async fn agree(agreements: Agreements) -> Vec<SharedSecret> {
    let Some(subtle) = subtle_crypto() else { return Vec::new() };
    derive(&subtle, &agreements).await.unwrap_or_default()
}

async fn derive(
    subtle: &SubtleCrypto,
    agreements: &Agreements,
) -> Result<Vec<SharedSecret>, JsValue> {
    // PKCS #8 for P-256 (RFC 5915), up to the private key and from there to the public one.
    const HEAD: &[u8] = b"\x30\x81\x87\x02\x01\x00\x30\x13\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\
                          \x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07\x04\x6d\x30\x6b\x02\x01\x01\x04\x20";
    const MIDDLE: &[u8] = b"\xa1\x44\x03\x42\x00";
    let ecdh = |key: &str, value: &JsValue| {
        let algorithm = Object::new();
        Reflect::set(&algorithm, &"name".into(), &"ECDH".into())?;
        Reflect::set(&algorithm, &key.into(), value).map(|_| algorithm)
    };
    let curve = ecdh("namedCurve", &"P-256".into())?;
    let import = |format, bytes: &[u8], usages: Array| {
        let bytes = Uint8Array::from(bytes);
        let call = subtle.import_key_with_object(format, &bytes, &curve, false, &usages);
        bytes.fill(0, 0, bytes.length());
        call
    };
    let all = async |calls: Result<Array, JsValue>| {
        JsFuture::from(Promise::all(&calls?.into())).await.map(JsValue::unchecked_into::<Array>)
    };

    let Agreements { private, public, others } = agreements;
    let pair = Zeroizing::new([HEAD, &**private, MIDDLE, public].concat());
    let own = JsFuture::from(import("pkcs8", &pair, Array::of1(&"deriveBits".into()))?).await?;
    let others =
        all(others.iter().map(|other| import("raw", other, Array::new())).collect()).await?;
    let derive =
        |other| subtle.derive_bits_with_object(&ecdh("public", &other)?, own.unchecked_ref(), 256);
    let take = |bits| {
        let (bits, mut secret) = (Uint8Array::new(&bits), SharedSecret::default());
        bits.copy_to(&mut *secret);
        bits.fill(0, 0, bits.length());
        secret
    };
    Ok(all(others.into_iter().map(derive).collect()).await?.into_iter().map(take).collect())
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
    for mut segment in vector.segments(CHUNK) {
        let (offset, length) = (segment.offset, segment.bytes.len());
        let counter = Uint8Array::from(((offset / BLOCK) as u128).to_be_bytes().as_slice());
        let parameters = AesCtrParams::new("AES-CTR", &counter, 32);
        let (zeros, buffer) = (zeros.subarray(0, length as u32), &mut buffer[..length]);
        let encrypt = |key| subtle.encrypt_with_object_and_buffer_source(&parameters, key, &zeros);
        let mut calls =
            keys.iter().map(|key| encrypt(key).map(JsFuture::from)).zip(masks).peekable();
        while let Some((call, mask)) = calls.next() {
            // Starts the next call, for hosts that encrypt on another thread while this one adds.
            calls.peek();
            let keystream = call?.await?;
            Uint8Array::new(&keystream).copy_to(buffer);
            bin.free(&keystream);
            segment.combine(buffer, mask.sign);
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
