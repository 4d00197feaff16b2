//! Verifies the JWTs with which an app's back end vouches for its clients.
//!
//! No refusal quotes a token or its claims, so none can end up in a log.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Mutex;

use anyhow::{Context, Result};
use covey_shared::{Code, Digest, Refusal};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Validation, get_current_timestamp};
use serde_json::Value;

use super::keys::Key;
use super::watched::{File, Watched};
use crate::lock::lock;
use covey_rounds::TokenSubject;

/// In the claim `tasks`. No task can have this name.
pub const ALL_TASKS: &str = "*";
/// This is in the year 5138 as seconds, and in 1973 as milliseconds.
const LATEST_EXPIRY: f64 = 1e11;
const REMEMBERED_TOKENS: usize = 100_000;

#[derive(clap::Args)]
#[command(next_help_heading = "Clients' tokens")]
pub struct TokenArgs {
    /// The secret with which the app's back end signs clients' JWTs, of 32 bytes or more
    #[arg(long, value_name = "SECRET")]
    jwt_secret: Option<String>,
    /// A file with such a secret; repeat for more. It is read again when it changes
    #[arg(long, value_name = "FILE", value_delimiter = ',')]
    jwt_secret_file: Vec<PathBuf>,
    /// A PEM or JWKS file of public keys that verify clients' JWTs; repeat for more. It is read
    /// again when it changes
    #[arg(long, value_name = "FILE", value_delimiter = ',')]
    jwt_keys: Vec<PathBuf>,
    /// Require this `iss` of every token
    #[arg(long, value_name = "TEXT")]
    jwt_issuer: Option<String>,
    /// Require this `aud` of every token. Without it, a token that has an `aud` is refused
    #[arg(long, value_name = "TEXT")]
    jwt_audience: Option<String>,
}

impl TokenArgs {
    /// `None` if no key is given.
    pub async fn load(self) -> Result<Option<ClientTokens>> {
        let Self { jwt_secret, jwt_secret_file, jwt_keys, jwt_issuer, jwt_audience } = self;
        let secret_files = jwt_secret_file.len();
        let paths = [jwt_secret_file, jwt_keys].concat();
        if jwt_secret.is_none() && paths.is_empty() {
            anyhow::ensure!(
                jwt_issuer.is_none() && jwt_audience.is_none(),
                "--jwt-issuer and --jwt-audience need --jwt-secret, --jwt-secret-file or --jwt-keys"
            );
            return Ok(None);
        }
        let parse = move |files: &[File]| {
            let secret = jwt_secret.as_deref().map(Key::secret).transpose();
            let mut keys = Vec::from_iter(secret.context("cannot use --jwt-secret")?);
            for (index, File { path, text }) in files.iter().enumerate() {
                let found = if index < secret_files {
                    Key::secret(text).map(|key| vec![key])
                } else {
                    Key::public_keys(text)
                };
                keys.extend(found.with_context(|| format!("cannot use {}", path.display()))?);
            }
            Ok(Keyring { keys, verified: Mutex::default() })
        };

        let mut validation = Validation::default();
        (validation.validate_nbf, validation.validate_aud) = (true, jwt_audience.is_some());
        for (name, wanted, allowed) in
            [("iss", jwt_issuer, &mut validation.iss), ("aud", jwt_audience, &mut validation.aud)]
        {
            validation.required_spec_claims.extend(wanted.is_some().then(|| name.into()));
            *allowed = wanted.map(|wanted| [wanted].into());
        }
        let keyring = Watched::new("the keys for clients' tokens", paths, parse).await?;
        Ok(Some(ClientTokens { keyring, validation }))
    }
}

pub struct ClientTokens {
    keyring: Watched<Keyring>,
    validation: Validation,
}

struct Keyring {
    keys: Vec<Key>,
    /// By the hash of a token and a task. A waiting client sends its token every few seconds, and a
    /// signature costs more than the rest of its request. New keys start with none remembered.
    verified: Mutex<HashMap<Digest, Grant>>,
}

#[derive(Clone)]
struct Grant {
    subject: TokenSubject,
    /// In seconds since 1970.
    expiry: u64,
}

impl ClientTokens {
    /// Whom the token names, if it lets them take part in this task now.
    pub fn verify(&self, token: &[u8], task: &str) -> Result<TokenSubject, Refusal> {
        let keyring = self.keyring.get();
        let name = Digest::of_parts("covey token", &[token, task.as_bytes()]);
        let remembered = lock(&keyring.verified).get(&name).cloned();
        let grant = match remembered {
            Some(grant) => grant,
            None => {
                let grant = read_grant(&self.decode(&keyring.keys, token)?, task)?;
                let mut verified = lock(&keyring.verified);
                if verified.len() >= REMEMBERED_TOKENS {
                    verified.clear();
                }
                verified.insert(name, grant.clone());
                grant
            }
        };
        // The library's minute of leeway suits `nbf`. A client can renew a token that has expired.
        if grant.expiry > get_current_timestamp() { Ok(grant.subject) } else { Err(expired()) }
    }

    /// The claims, if one of the keys signed them.
    fn decode(&self, keys: &[Key], token: &[u8]) -> Result<Value, Refusal> {
        let malformed = || refuse("is not a JWT signed with HMAC, RSA, ES256, ES384 or EdDSA");
        let header = jsonwebtoken::decode_header(token).map_err(|_| malformed())?;
        let validation = Validation { algorithms: vec![header.alg], ..self.validation.clone() };
        let mut refusal = refuse("has an `alg` or a `kid` that fits none of the aggregator's keys");
        for key in keys.iter().filter(|key| key.fits(&header)) {
            let error = match jsonwebtoken::decode::<Value>(token, &key.decoding, &validation) {
                // A provider's keys sign for its other customers too (RFC 7519, 4.1.3).
                Ok(token) if !validation.validate_aud && token.claims.get("aud").is_some() => {
                    return Err(refuse("has an `aud`, and the aggregator has no --jwt-audience"));
                }
                Ok(token) => return Ok(token.claims),
                Err(error) => error.into_kind(),
            };
            return Err(match error {
                ErrorKind::InvalidSignature => {
                    refusal = refuse("has a signature that none of the aggregator's keys verifies");
                    continue;
                }
                ErrorKind::ExpiredSignature => expired(),
                ErrorKind::ImmatureSignature => refuse("is not valid yet, by its `nbf`"),
                ErrorKind::InvalidIssuer => refuse("has another `iss` than --jwt-issuer"),
                ErrorKind::InvalidAudience => refuse("has another `aud` than --jwt-audience"),
                ErrorKind::MissingRequiredClaim(name) | ErrorKind::InvalidClaimFormat(name) => {
                    refuse(&format!("lacks a valid `{name}`"))
                }
                _ => malformed(),
            });
        }
        Err(refusal)
    }
}

fn read_grant(claims: &Value, task: &str) -> Result<Grant, Refusal> {
    let subject = claims["sub"].as_str().filter(|subject| !subject.is_empty());
    let subject = subject.ok_or_else(|| refuse("lacks a `sub` that names its user in a string"))?;
    let expiry = claims["exp"].as_f64().filter(|&expiry| expiry < LATEST_EXPIRY);
    let expiry = expiry.ok_or_else(|| refuse("must give `exp` in seconds, not milliseconds"))?;
    let tasks = match &claims["tasks"] {
        Value::Array(tasks) => tasks.as_slice(),
        one @ Value::String(_) => std::slice::from_ref(one),
        _ => return Err(refuse("lacks `tasks`, the list of the tasks that it is for")),
    };
    if !tasks.iter().any(|named| named == task || named == ALL_TASKS) {
        return Err(refuse(&format!("does not list {task:?} in its `tasks`")));
    }
    Ok(Grant { subject: TokenSubject(subject.into()), expiry: expiry as u64 })
}

fn expired() -> Refusal {
    refuse("has expired")
}

fn refuse(cause: &str) -> Refusal {
    Code::Unauthorized.because(format!("the client's token {cause}"))
}
