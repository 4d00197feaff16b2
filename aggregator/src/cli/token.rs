//! `covey token`: signs a client's token as an app's back end would, for trying things out.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use covey_server::access::{ALL_TASKS, check_secret, read_text};
use jsonwebtoken::{EncodingKey, Header, get_current_timestamp};
use serde_json::json;

use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    /// Whom the token names, such as a user's id
    subject: String,
    /// A task that the token is for; repeat for more
    #[arg(long, value_name = "NAME", value_delimiter = ',', default_value = ALL_TASKS)]
    task: Vec<String>,
    /// How long the token lasts
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = humantime::parse_duration)]
    expires_in: Duration,
    /// The secret that the server was given
    #[arg(long, value_name = "SECRET", required_unless_present = "jwt_secret_file")]
    jwt_secret: Option<String>,
    /// A file with that secret. Of several, the first is used
    #[arg(long, value_name = "FILE", value_delimiter = ',')]
    jwt_secret_file: Vec<PathBuf>,
    /// The token's `iss`
    #[arg(long, value_name = "TEXT")]
    jwt_issuer: Option<String>,
    /// The token's `aud`
    #[arg(long, value_name = "TEXT")]
    jwt_audience: Option<String>,
}

pub fn run(args: Args, output: Output) -> Result<()> {
    let secret = match args.jwt_secret_file.first() {
        Some(path) => read_text(path).with_context(|| format!("cannot read {}", path.display()))?,
        None => args.jwt_secret.unwrap_or_default(),
    };
    check_secret(&secret)?;
    let expiry = get_current_timestamp().saturating_add(args.expires_in.as_secs());
    let mut claims = json!({ "sub": args.subject, "tasks": args.task, "exp": expiry });
    for (name, value) in [("iss", args.jwt_issuer), ("aud", args.jwt_audience)] {
        if let Some(value) = value {
            claims[name] = value.into();
        }
    }
    let key = EncodingKey::from_secret(secret.as_bytes())?;
    let token = jsonwebtoken::encode(&Header::default(), &claims, &key)?;
    output.print(&json!({ "token": token, "claims": claims }), || token.clone())
}
