//! The aggregators that a helper serves, each known by its token.

use std::collections::{BTreeMap, HashMap};
use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use covey_helper::{Aggregator, TOKEN_VARIABLE};
use covey_shared::{Digest, batch};
use covey_store::BatchQuota;
use reqwest::Url;
use serde::Deserialize;

use super::watched::{File, Watched};

/// The name of the aggregator whose token is in the environment.
const DEFAULT_NAME: &str = "default";
const SHORT_TOKEN: usize = 16;
const MAX_NAME: usize = 64;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Aggregators and their quotas")]
pub struct AggregatorArgs {
    /// A TOML file of the aggregators to serve, with their tokens, origins and quotas. It is read
    /// again when it changes
    #[arg(long, value_name = "FILE")]
    aggregators: Option<PathBuf>,
    /// The most batches that one aggregator may have here
    #[arg(long, value_name = "N", default_value = "1000")]
    max_batches: NonZeroU32,
    /// The most that the sums of one aggregator's batches may take, open or released
    #[arg(long, value_name = "MIB", default_value = "4096")]
    max_storage: NonZeroU32,
    /// The most requests a second from one aggregator, or from an address without a token
    #[arg(long, value_name = "N", default_value = "200")]
    max_request_rate: NonZeroU32,
    /// The most lists of reports that one aggregator may have verified or released at once
    #[arg(long, value_name = "N", default_value = "4")]
    max_lists: NonZeroU16,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    token: Tokens,
    origins: Option<Vec<String>>,
    max_batches: Option<NonZeroU32>,
    max_storage: Option<NonZeroU32>,
    max_request_rate: Option<NonZeroU32>,
    max_lists: Option<NonZeroU16>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`token` must be a string, or a list of strings")]
enum Tokens {
    One(String),
    Several(Vec<String>),
}

impl Default for Tokens {
    fn default() -> Self {
        Self::Several(Vec::new())
    }
}

#[derive(Clone)]
pub struct Served {
    pub aggregator: Arc<Aggregator>,
    pub request_rate: u32,
}

/// By a token's hash, so that comparing leaks nothing through timing.
type ByToken = HashMap<Digest, Served>;

pub struct Aggregators {
    by_token: Watched<ByToken>,
    /// For an address without a token.
    pub(crate) public_rate: NonZeroU32,
}

impl Aggregators {
    pub(crate) fn find(&self, token: &[u8]) -> Option<Served> {
        self.by_token.get().get(&Digest::of(token)).cloned()
    }
}

impl AggregatorArgs {
    /// `token` is the environment's. A helper that only this machine reaches may have short tokens.
    pub async fn load(self, token: Option<String>, is_local: bool) -> Result<Aggregators> {
        ensure!(
            token.is_some() || self.aggregators.is_some(),
            "set {TOKEN_VARIABLE} to a token for the aggregator, such as the output of `openssl rand \
             -hex 32`, or name several aggregators with --aggregators"
        );
        let (paths, public_rate) =
            (self.aggregators.iter().cloned().collect(), self.max_request_rate);
        let parse = move |files: &[File]| {
            let mut by_token = ByToken::new();
            if let Some(token) = &token {
                let entry = Entry { token: Tokens::One(token.clone()), ..Entry::default() };
                self.add(&mut by_token, DEFAULT_NAME, entry, is_local).context(TOKEN_VARIABLE)?;
            }
            for File { path, text } in files {
                let path = path.display();
                for (name, entry) in entries(text).with_context(|| path.to_string())? {
                    let context = || format!("{path}: the aggregator {name:?}");
                    let is_free = token.is_none() || name != DEFAULT_NAME;
                    ensure!(is_free, "{}: {TOKEN_VARIABLE} has that name", context());
                    self.add(&mut by_token, &name, entry, is_local).with_context(context)?;
                }
            }
            Ok(by_token)
        };
        Ok(Aggregators {
            by_token: Watched::new("the aggregators", paths, parse).await?,
            public_rate,
        })
    }

    fn add(&self, by_token: &mut ByToken, name: &str, entry: Entry, is_local: bool) -> Result<()> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        ensure!(
            (1..=MAX_NAME).contains(&name.len()) && name.chars().all(is_plain),
            "a name has up to {MAX_NAME} letters, digits, `-`, `_` and `.`"
        );
        let origins =
            entry.origins.map(|all| all.iter().map(|text| origin(text)).collect::<Result<_>>());
        let quota = BatchQuota {
            batches: entry.max_batches.unwrap_or(self.max_batches).get().into(),
            bytes: u64::from(entry.max_storage.unwrap_or(self.max_storage).get()) << 20,
        };
        let turns = entry.max_lists.unwrap_or(self.max_lists).get();
        let served = Served {
            aggregator: Arc::new(Aggregator::new(name.into(), origins.transpose()?, quota, turns)),
            request_rate: entry.max_request_rate.unwrap_or(self.max_request_rate).get(),
        };
        let tokens = match entry.token {
            Tokens::One(token) => vec![token],
            Tokens::Several(tokens) => tokens,
        };
        for token in tokens.iter().map(|token| token.trim()) {
            let fits_header = token.bytes().all(|byte| (b' '..=b'~').contains(&byte));
            ensure!(
                !token.is_empty() && fits_header,
                "a token must be printable ASCII, and not empty"
            );
            ensure!(
                is_local || token.len() >= SHORT_TOKEN,
                "a token of under {SHORT_TOKEN} characters could be guessed; try `openssl rand -hex 32`"
            );
            let earlier = by_token.insert(Digest::of(token.as_bytes()), served.clone());
            ensure!(earlier.is_none(), "its token is listed twice");
        }
        Ok(())
    }
}

fn origin(text: &str) -> Result<String> {
    let is_bare = |url: &Url| url.origin().is_tuple() && url.path() == "/" && !text.contains('*');
    let url = Url::parse(text).ok().filter(is_bare);
    let url = url
        .with_context(|| format!("{text:?} is not an origin, such as https://covey.example.com"))?;
    Ok(batch::origin(&url.origin().ascii_serialization()).into())
}

/// The library's errors quote the line and the value, either of which may hold a token.
fn entries(text: &str) -> Result<BTreeMap<String, Entry>> {
    toml::from_str(text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        let problem = match error.message() {
            quoting if quoting.contains('"') => "a value has the wrong type, or is not in a table",
            problem => problem,
        };
        anyhow!("line {}: {problem}", before.matches('\n').count() + 1)
    })
}
