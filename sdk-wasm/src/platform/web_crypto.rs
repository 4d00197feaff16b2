//! Masks through WebCrypto, whose AES is many times faster than any in wasm.

use covey_shared::secagg::Masked;
use covey_shared::secagg::client::{Masking, Uploaded};
use covey_shared::vector::BLOCK;
use js_sys::{Array, Reflect, Uint8Array};
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::JsFuture;
use web_sys::{AesCtrParams, Crypto, CryptoKey, SubtleCrypto};

use crate::Error;

/// Large enough to hide the cost of a WebCrypto call, and small enough to stay in cache.
const KEYSTREAM_CHUNK: usize = 256 * 1024;

pub(crate) async fn apply_masks(masking: Masking) -> Result<(Uploaded, Masked), Error> {
    // Browsers withhold WebCrypto from pages that are served without HTTPS.
    let Some(subtle) = subtle_crypto() else { return Ok(masking.finish()) };
    let mut aes =
        WebAes { subtle, zeros: Uint8Array::new_with_length(KEYSTREAM_CHUNK as u32), key: None };
    let keystream =
        async |key: &[u8; 16], offset, buffer: &mut [u8]| aes.keystream(key, offset, buffer).await;
    masking
        .finish_with(KEYSTREAM_CHUNK, keystream)
        .await
        .map_err(|error| Error::Crypto(format!("{error:?}")))
}

fn subtle_crypto() -> Option<SubtleCrypto> {
    let crypto =
        Reflect::get(&js_sys::global(), &"crypto".into()).ok().filter(JsValue::is_object)?;
    Some(crypto.unchecked_into::<Crypto>().subtle()).filter(|subtle| subtle.is_object())
}

struct WebAes {
    subtle: SubtleCrypto,
    zeros: Uint8Array,
    key: Option<CryptoKey>,
}

impl WebAes {
    /// Each mask's chunks come in order, so a key is imported once, at offset zero.
    async fn keystream(
        &mut self,
        key: &[u8; 16],
        offset: usize,
        buffer: &mut [u8],
    ) -> Result<(), JsValue> {
        let key = match &self.key {
            Some(imported) if offset > 0 => imported,
            _ => {
                let (raw, usages) =
                    (Uint8Array::from(key.as_slice()), Array::of1(&"encrypt".into()));
                let import =
                    self.subtle.import_key_with_str("raw", &raw, "AES-CTR", false, &usages)?;
                let imported = JsFuture::from(import).await;
                raw.fill(0, 0, 16);
                self.key.insert(imported?.unchecked_into())
            }
        };
        let counter = Uint8Array::from(((offset / BLOCK) as u128).to_be_bytes().as_slice());
        let parameters = AesCtrParams::new("AES-CTR", &counter, 32);
        let zeros = self.zeros.subarray(0, buffer.len() as u32);
        let encrypt =
            self.subtle.encrypt_with_object_and_buffer_source(&parameters, key, &zeros)?;
        Uint8Array::new(&JsFuture::from(encrypt).await?).copy_to(buffer);
        Ok(())
    }
}
