//! Reads the keys that verify clients' tokens.
//!
//! A key's own kind decides its algorithms, and never a token. So a token cannot have a public key
//! taken for a shared secret.

use anyhow::{Context, Result, bail, ensure};
use jsonwebtoken::jwk::{AlgorithmParameters, EllipticCurve, Jwk, JwkSet, PublicKeyUse};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, Header};

/// RFC 7518 asks for these sizes, in sections 3.2 and 3.3.
const MIN_SECRET_BYTES: usize = 32;
const MIN_RSA_BITS: usize = 2048;
const PEM_START: &str = "-----BEGIN ";
const KINDS: &str = "an RSA, P-256, P-384 or Ed25519 public key";

pub struct Key {
    pub decoding: DecodingKey,
    algorithms: Vec<Algorithm>,
    id: Option<String>,
}

pub fn check_secret(secret: &str) -> Result<()> {
    ensure!(
        secret.len() >= MIN_SECRET_BYTES,
        "a secret needs at least {MIN_SECRET_BYTES} bytes; make one with `openssl rand -hex 32`"
    );
    ensure!(!secret.contains(PEM_START), "it is a key and not a secret; give it to --jwt-keys");
    Ok(())
}

impl Key {
    pub fn secret(secret: &str) -> Result<Self> {
        check_secret(secret)?;
        let algorithms = AlgorithmFamily::Hmac.algorithms().to_vec();
        Ok(Self { decoding: DecodingKey::from_secret(secret.as_bytes())?, algorithms, id: None })
    }

    /// All the keys in a PEM or JWKS file.
    pub fn public_keys(text: &str) -> Result<Vec<Self>> {
        let keys =
            if text.starts_with('{') { Self::from_jwks(text)? } else { Self::from_pem(text)? };
        ensure!(!keys.is_empty(), "it must have {KINDS}, as PEM or JWKS");
        Ok(keys)
    }

    fn from_pem(text: &str) -> Result<Vec<Self>> {
        ensure!(
            !text.contains("PRIVATE KEY-----"),
            "it has a private key; give the server only what `openssl pkey -pubout` makes of it"
        );
        let kinds = [DecodingKey::from_rsa_pem, DecodingKey::from_ec_pem, DecodingKey::from_ed_pem];
        // Each of those reads the first block of its text.
        let block = |(start, _)| {
            let key = kinds.iter().find_map(|read| read(&text.as_bytes()[start..]).ok());
            Self::public(key.with_context(|| format!("a block is not {KINDS}"))?)
        };
        text.match_indices(PEM_START).map(block).collect()
    }

    /// A provider's set may have keys for other uses, which RFC 7517 says to pass over.
    fn from_jwks(text: &str) -> Result<Vec<Self>> {
        let set: JwkSet = serde_json::from_str(text).context("it is not a JWKS")?;
        let usable = |jwk: &Jwk| {
            let warn = |error: &anyhow::Error| {
                tracing::warn!(kid = jwk.common.key_id, "left out a key of a JWKS: {error}");
            };
            Self::from_jwk(jwk).inspect_err(warn).ok()
        };
        let for_signing = |jwk: &&Jwk| jwk.common.public_key_use != Some(PublicKeyUse::Encryption);
        Ok(set.keys.iter().filter(for_signing).filter_map(usable).collect())
    }

    fn from_jwk(jwk: &Jwk) -> Result<Self> {
        let mut key = Self::public(DecodingKey::from_jwk(jwk)?)?;
        if let Some(named) = jwk.common.key_algorithm {
            key.algorithms.retain(|&algorithm| named == algorithm.into());
            ensure!(!key.algorithms.is_empty(), "its `alg` does not fit it");
        }
        Ok(Self { id: jwk.common.key_id.clone(), ..key })
    }

    fn public(decoding: DecodingKey) -> Result<Self> {
        use AlgorithmParameters as Kind;
        let algorithms = match Jwk::from_decoding_key(&decoding, None).map(|jwk| jwk.algorithm) {
            Ok(Kind::RSA(key)) => {
                // A character of base64 holds 6 bits.
                ensure!(6 * key.n.len() >= MIN_RSA_BITS, "an RSA key needs {MIN_RSA_BITS} bits");
                AlgorithmFamily::Rsa.algorithms().to_vec()
            }
            Ok(Kind::EllipticCurve(key)) if key.curve == EllipticCurve::P256 => {
                vec![Algorithm::ES256]
            }
            Ok(Kind::EllipticCurve(_)) => vec![Algorithm::ES384],
            Ok(Kind::OctetKeyPair(_)) => vec![Algorithm::EdDSA],
            _ => bail!("a key is not {KINDS}"),
        };
        // This fails for a point of another curve of the same size.
        let trial = jsonwebtoken::crypto::verify("", b"", &decoding, algorithms[0]);
        ensure!(trial.is_ok(), "a key is not {KINDS}");
        Ok(Self { decoding, algorithms, id: None })
    }

    pub fn fits(&self, header: &Header) -> bool {
        let named_another = self.id.is_some() && header.kid.is_some() && self.id != header.kid;
        self.algorithms.contains(&header.alg) && !named_another
    }
}
