//! A helper's signing keys. Several can sign at once, so pages can move from one to the next.

use std::fmt::Write;

use anyhow::{Context, Result, bail, ensure};
use covey_shared::batch::{HelperKey, SigningKey};
use covey_store::{HelperStore, Retired, StoreError};
use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;
use zeroize::Zeroizing;

const HEADING: &str =
    "# A Covey helper's signing keys: each line has a public key and its private key.\n";

fn damaged() -> StoreError {
    StoreError::Damaged("a signing key cannot be read".into())
}

/// Oldest first.
async fn live(store: &HelperStore) -> Result<Vec<HelperKey>, StoreError> {
    let rows = store.keys().await?.into_iter().filter(|row| row.retired.is_none());
    rows.map(|row| row.key.parse().map_err(|_| damaged())).collect()
}

/// `None` if the key is unknown or retired.
pub(crate) async fn signing(
    store: &HelperStore,
    key: HelperKey,
) -> Result<Option<SigningKey>, StoreError> {
    let Some(secret) = store.key_secret(&key.to_string()).await? else { return Ok(None) };
    let signing = SigningKey::from_bytes(&secret).filter(|signing| signing.public() == key);
    signing.map(Some).ok_or_else(damaged)
}

/// For a helper that starts. It draws the first key.
pub async fn newest(store: &HelperStore) -> Result<HelperKey, StoreError> {
    store.empty_log().await;
    if let Some(key) = live(store).await?.pop() {
        return Ok(key);
    }
    let drawn = SigningKey::random(&mut UnwrapErr(SysRng));
    store.add_first_key(&drawn.public().to_string(), &*drawn.to_bytes()).await?;
    live(store).await?.pop().ok_or_else(damaged)
}

async fn keep(store: &HelperStore, key: &SigningKey) -> Result<HelperKey> {
    store.add_key(&key.public().to_string(), &*key.to_bytes()).await?;
    Ok(key.public())
}

pub async fn add(store: &HelperStore) -> Result<HelperKey> {
    keep(store, &SigningKey::random(&mut UnwrapErr(SysRng))).await
}

pub async fn retire(store: &HelperStore, key: HelperKey) -> Result<()> {
    match store.retire_key(&key.to_string()).await? {
        Retired::Done => Ok(()),
        Retired::Unknown => bail!("this helper has no key {key}"),
        Retired::Last => bail!("no other key signs; run `covey helper key add` first"),
    }
}

/// The keys that sign, and a text that holds their secrets.
pub async fn export(store: &HelperStore) -> Result<(Vec<HelperKey>, Zeroizing<String>)> {
    let keys = live(store).await?;
    ensure!(!keys.is_empty(), "this helper has no key yet");
    // Growing would leave copies behind.
    let mut text = Zeroizing::new(String::with_capacity(HEADING.len() + 128 * keys.len()));
    text.push_str(HEADING);
    for &key in &keys {
        let signing =
            signing(store, key).await?.context("a key was retired meanwhile; try again")?;
        writeln!(text, "{key} {}", *Zeroizing::new(hex::encode(signing.to_bytes())))?;
    }
    Ok((keys, text))
}

/// Adds what [`export`] gave, unless a line is damaged. A key that was retired here stays so.
pub async fn import(store: &HelperStore, text: Zeroizing<String>) -> Result<Vec<HelperKey>> {
    let parse = |line: &str| {
        let (public, secret) = line.split_once(' ')?;
        let key = SigningKey::from_bytes(&Zeroizing::new(hex::decode(secret).ok()?))?;
        (key.public().to_string() == public).then_some(key)
    };
    let mut keys = Vec::new();
    for (number, line) in (1..).zip(text.lines().map(str::trim)) {
        if !line.is_empty() && !line.starts_with('#') {
            let damaged =
                || format!("line {number} is not a key as `covey helper key export` writes it");
            keys.push(parse(line).with_context(damaged)?);
        }
    }
    let known = store.keys().await?;
    keys.retain(|key| {
        let public = key.public().to_string();
        !known.iter().any(|row| row.key == public && row.retired.is_some())
    });
    ensure!(!keys.is_empty(), "it has no key, or only those that this helper has retired");
    let mut added = Vec::new();
    for key in &keys {
        added.push(keep(store, key).await?);
    }
    Ok(added)
}
