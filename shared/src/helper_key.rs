//! The public key by which a page and a task name their helper.

use std::{fmt, str::FromStr};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A compressed SEC1 point on P-256, written in base64url. Bytes that are no point verify nothing.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct HelperKey(pub [u8; 33]);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("not a helper's key: give the 44 characters that `covey helper` prints after \"key\"")]
pub struct InvalidKey;

impl fmt::Display for HelperKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&BASE64_URL_SAFE_NO_PAD.encode(self.0))
    }
}

impl fmt::Debug for HelperKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for HelperKey {
    type Err = InvalidKey;

    fn from_str(text: &str) -> Result<Self, InvalidKey> {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(text).ok().and_then(|all| all.try_into().ok());
        let is_point = |bytes: &[u8; 33]| {
            matches!(bytes[0], 2 | 3) && p256::PublicKey::from_sec1_bytes(bytes).is_ok()
        };
        bytes.filter(is_point).map(Self).ok_or(InvalidKey)
    }
}

impl Serialize for HelperKey {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for HelperKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}
