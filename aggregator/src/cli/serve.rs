//! `covey serve`.

use std::collections::HashSet;
use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use covey_helper::Credentials;
use covey_server::access::tls::TlsArgs;
use covey_server::access::{ClientTokens, TokenArgs};
use covey_server::admin::ServedFile;
use covey_server::{Access, Clients, Limits, Membership, Server, Weakening, parse_network};
use covey_shared::Digest;
use covey_shared::secagg::Kernels;
use covey_store::{Location, Proposal, Store};
use ipnet::IpNet;
use reqwest::header::HeaderValue;
use reqwest::{Certificate, Url};
use tokio::net::{TcpListener, lookup_host};
use tokio_util::sync::CancellationToken;

use super::environment::{TOKEN_VARIABLE, token};
use super::stop::Signals;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    /// Task files. Tasks that are already in the data folder run too
    #[arg(value_name = "TASK.toml")]
    tasks: Vec<PathBuf>,
    /// The address to listen on; port 0 takes a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8470")]
    listen: String,
    /// The folder for the database and the models
    #[arg(long, value_name = "DIR", default_value = "covey-data")]
    data_dir: PathBuf,
    /// An origin whose pages may call the server, such as https://app.example.com; repeat for more
    #[arg(long, value_name = "ORIGIN", value_parser = parse_origin, value_delimiter = ',')]
    allow_origin: Vec<HeaderValue>,
    /// A proxy's address or network, whose X-Forwarded-For is believed; repeat for more
    #[arg(long, value_name = "ADDR", value_parser = parse_network, value_delimiter = ',')]
    trusted_proxy: Vec<IpNet>,
    /// Serve beyond loopback without clients' tokens, so that anyone can invent clients
    #[arg(long)]
    allow_anonymous: bool,
    /// Another address that serves only /metrics, /healthz and /readyz, without TLS or a token
    #[arg(long, value_name = "ADDR")]
    metrics_listen: Option<String>,
    /// How long cohorts may go on after SIGTERM or Ctrl-C
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = humantime::parse_duration)]
    stop_timeout: Duration,
    /// A PostgreSQL database that several nodes share [default: SQLite, in the data folder]
    #[arg(long, value_name = "URL", requires = "blob_url")]
    database_url: Option<String>,
    /// Where the models are kept: s3://BUCKET/PREFIX or file:///FOLDER [default: the data folder]
    #[arg(long, value_name = "URL")]
    blob_url: Option<String>,
    /// How long a blob can still be read after it has ceased to be needed
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = humantime::parse_duration)]
    blob_grace: Duration,
    /// Where the other nodes reach this one [default: worked out from --listen]
    #[arg(long, value_name = "URL", value_parser = parse_node_url)]
    advertise_url: Option<Url>,
    /// How long this node may be silent before the others take its work
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_lease)]
    lease: Duration,
    #[command(flatten)]
    weakening: Weakening,
    #[command(flatten)]
    tokens: TokenArgs,
    #[command(flatten)]
    tls: TlsArgs,
    #[command(flatten)]
    limits: Limits,
}

fn parse_lease(text: &str) -> Result<Duration> {
    let lease = humantime::parse_duration(text)?;
    ensure!((1..=3600).contains(&lease.as_secs()), "it must be between 1s and 1h");
    Ok(lease)
}

fn parse_node_url(text: &str) -> Result<Url> {
    let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    url.context("it must begin with http:// or https://, as in http://10.0.0.5:8470")
}

/// Browsers send an origin in one exact form, so a trailing slash or a capital must not matter.
fn parse_origin(text: &str) -> Result<HeaderValue> {
    let url = Url::parse(text)
        .ok()
        .filter(|url| url.origin().is_tuple() && url.path() == "/" && !text.contains('*'));
    let url = url
        .context("name one origin with its scheme and no path, such as https://app.example.com")?;
    Ok(url.origin().ascii_serialization().try_into()?)
}

pub async fn run(args: Args, authorities: Option<Vec<Certificate>>, output: Output) -> Result<()> {
    let folder = &args.data_dir;
    let location = Location {
        folder: folder.clone(),
        database_url: args.database_url,
        blob_url: args.blob_url,
    };
    let read = |path: &PathBuf| ServedFile::read(path, location.require_data().is_ok());
    let files: Vec<ServedFile> = args.tasks.iter().map(read).collect::<Result<_>>()?;
    let mut names = HashSet::new();
    for ServedFile { name, .. } in &files {
        ensure!(names.insert(name), "two task files have the `name` {name:?}");
    }
    let cannot_listen = || format!("cannot listen on {}", args.listen);
    let addresses: Vec<_> = lookup_host(&args.listen).await.with_context(cannot_listen)?.collect();
    let is_local = args.trusted_proxy.is_empty() && addresses.iter().all(is_loopback);
    let clients = clients(args.tokens.load().await?, args.allow_anonymous, is_local)?;
    let certificate = args.tls.load().await?;
    let listener = TcpListener::bind(&*addresses).await.with_context(cannot_listen)?;
    location.require_unmoved()?;
    let store = Store::open(&location).await?;
    store.find_schemas().await?;
    let mut proposals = Vec::new();
    for file in files {
        proposals.extend(file.proposal(&store).await?);
    }
    let tokens = token(covey_helper::TOKEN_VARIABLE).map(Into::into);
    let helpers = Credentials { tokens, authorities: authorities.clone() };
    for Proposal { task, .. } in &proposals {
        if let Some((url, _)) = task.helper.as_ref().and_then(|helper| helper.remote()) {
            helpers.header(url).with_context(|| format!("cannot run the task {:?}", task.name))?;
        }
    }
    for proposal in proposals {
        let Proposal { task, warnings, .. } = &proposal;
        warnings.iter().for_each(|warning| tracing::warn!(task = task.name, "{warning}"));
        covey_server::admin::register(&store, &proposal, args.weakening).await?;
    }
    let admin_token = admin_token(&store, folder, is_local).await?;
    let access =
        Access { admin_token, clients, origins: args.allow_origin, proxies: args.trusted_proxy };
    let (address, database_url) = (listener.local_addr()?, location.database_url.as_deref());
    let url = match args.advertise_url {
        Some(url) => url.into(),
        None => Membership::own_url(address, database_url)?,
    };
    if certificate.is_some() && database_url.is_some() && url.starts_with("http:") {
        tracing::warn!("nodes reach this one without TLS, unless --advertise-url is https://");
    }
    let monitor_listener = match &args.metrics_listen {
        Some(address) => Some(TcpListener::bind(address).await.context("--metrics-listen")?),
        None => None,
    };

    let (signals, stop) = (Signals::catch()?, CancellationToken::new());
    let membership = Membership { url, lease: args.lease, authorities, helpers };
    let server = Server::join(&store, membership).await?.limit(args.limits);
    if let Some(listener) = monitor_listener {
        tracing::info!(url = format!("http://{}", listener.local_addr()?), "serving metrics");
        server.monitor(listener);
    }
    let collector = server.start_collector(args.blob_grace).await;
    tracing::info!(kernels = Kernels::best().name, "ready");
    let url = format!("{}://{address}", if certificate.is_some() { "https" } else { "http" });
    output.print(&serde_json::json!({ "listening": url }), || format!("listening on {url}"))?;
    tokio::select! {
        served = server.run_until(&stop, listener, access, certificate) => served?,
        cut_short = signals.enforce(&stop, args.stop_timeout, "cohorts") => {
            bail!("{cut_short}; the clients of unfinished cohorts will start again");
        }
    }
    collector.stop().await;
    store.close().await;
    tracing::info!("stopped");
    Ok(())
}

fn is_loopback(address: &SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

fn clients(tokens: Option<ClientTokens>, allow_anonymous: bool, is_local: bool) -> Result<Clients> {
    if let Some(tokens) = tokens {
        ensure!(!allow_anonymous, "give --allow-anonymous or keys for clients' tokens, not both");
        return Ok(Clients::WithTokens(tokens.into()));
    }
    ensure!(
        allow_anonymous || is_local,
        "whoever reaches this server could invent clients; require their tokens with --jwt-secret \
         or --jwt-keys, or accept that with --allow-anonymous"
    );
    Ok(if allow_anonymous { Clients::Anyone } else { Clients::Local })
}

/// One that is drawn is kept in the database, so that all nodes have the same.
async fn admin_token(store: &Store, folder: &Path, is_local: bool) -> Result<Digest> {
    if let Some(given) = token(TOKEN_VARIABLE) {
        if !is_local && given.len() < 16 {
            tracing::warn!("{TOKEN_VARIABLE} is short enough to guess; try `openssl rand -hex 32`");
        }
        return Ok(Digest::of(given.as_bytes()));
    }
    let (token, path) = (store.secret("admin").await?, folder.join("admin-token"));
    let copy = || -> Result<()> {
        std::fs::create_dir_all(folder)?;
        // A temporary file is private to this user, and takes its name only once it is whole.
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        writeln!(file, "{token}")?;
        Ok(file.persist(&path).map(drop)?)
    };
    copy().with_context(|| format!("cannot write {}; set {TOKEN_VARIABLE}", path.display()))?;
    tracing::info!("the admin token is in {}", path.display());
    Ok(Digest::of(token.as_bytes()))
}
