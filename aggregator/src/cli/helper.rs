//! `covey helper`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use covey_helper::{Floors, Service, TOKEN_VARIABLE, keys};
use covey_server::access::AggregatorArgs;
use covey_server::access::tls::TlsArgs;
use covey_server::{HelperLimits, HelperServer, parse_network};
use covey_shared::secagg::Kernels;
use covey_store::HelperStore;
use ipnet::IpNet;
use serde_json::json;
use tokio::net::{TcpListener, lookup_host};
use tokio_util::sync::CancellationToken;

use super::environment::token;
use super::helper_keys;
use super::stop::Signals;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// The address to listen on; port 0 takes a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8471")]
    listen: String,
    /// The folder for the database
    #[arg(long, global = true, value_name = "DIR", default_value = "helper-data")]
    data_dir: PathBuf,
    /// A PostgreSQL database that several processes share [default: SQLite, in the data folder]
    #[arg(long, global = true, value_name = "URL")]
    database_url: Option<String>,
    /// A proxy's address or network, whose X-Forwarded-For is believed; repeat for more
    #[arg(long, value_name = "ADDR", value_parser = parse_network, value_delimiter = ',')]
    trusted_proxy: Vec<IpNet>,
    /// Another address that serves only /metrics, /healthz and /readyz, without TLS or a token
    #[arg(long, value_name = "ADDR")]
    metrics_listen: Option<String>,
    /// How long releases may go on after SIGTERM or Ctrl-C
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = humantime::parse_duration)]
    stop_timeout: Duration,
    #[command(flatten)]
    floors: Floors,
    #[command(flatten)]
    aggregators: AggregatorArgs,
    #[command(flatten)]
    tls: TlsArgs,
    #[command(flatten)]
    limits: HelperLimits,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List, add, retire and back up the signing keys, also while the helper runs
    #[command(subcommand)]
    Key(helper_keys::Command),
}

impl Args {
    pub fn is_server(&self) -> bool {
        self.command.is_none()
    }
}

pub async fn run(args: Args, output: Output) -> Result<()> {
    let (folder, database_url) = (&args.data_dir, args.database_url.as_deref());
    if let Some(Command::Key(command)) = args.command {
        return helper_keys::run(command, folder, database_url, output).await;
    }
    args.floors.validate()?;
    let cannot_listen = || format!("cannot listen on {}", args.listen);
    let addresses: Vec<_> = lookup_host(&args.listen).await.with_context(cannot_listen)?.collect();
    let is_loopback = addresses.iter().all(|address| address.ip().to_canonical().is_loopback());
    let is_proxied = !args.trusted_proxy.is_empty();
    let aggregators =
        args.aggregators.load(token(TOKEN_VARIABLE), is_loopback && !is_proxied).await?;
    let certificate = args.tls.load().await?;
    if !is_loopback && !is_proxied && certificate.is_none() {
        tracing::warn!(
            "tokens will arrive without TLS; give --tls-cert, or name a --trusted-proxy"
        );
    }
    let listener = TcpListener::bind(&*addresses).await.with_context(cannot_listen)?;
    let monitor_listener = match &args.metrics_listen {
        Some(address) => Some(TcpListener::bind(address).await.context("--metrics-listen")?),
        None => None,
    };
    let store = HelperStore::open(folder, database_url).await?;
    let key = keys::newest(&store).await?;

    let (signals, stop) = (Signals::catch()?, CancellationToken::new());
    let service = Service::new(store.clone(), args.floors, args.limits.max_work.get());
    let server = HelperServer::new(service, aggregators, args.trusted_proxy, args.limits);
    tracing::info!(kernels = Kernels::best().name, "ready");
    let scheme = if certificate.is_some() { "https" } else { "http" };
    let url = format!("{scheme}://{}", listener.local_addr()?);
    output.print(&json!({ "listening": url }), || format!("listening on {url}"))?;
    output.print(&json!({ "key": key }), || format!("key {key}"))?;
    if let Some(listener) = monitor_listener {
        let url = format!("http://{}", listener.local_addr()?);
        tracing::info!(url, "serving metrics");
        if output.json {
            output.print(&json!({ "metrics": url }), String::new)?;
        }
        server.monitor(listener);
    }
    tokio::select! {
        served = server.run_until(&stop, listener, certificate) => served?,
        cut_short = signals.enforce(&stop, args.stop_timeout, "releases") => {
            bail!("{cut_short}; aggregators will ask again for the unfinished releases");
        }
    }
    store.close().await;
    tracing::info!("stopped");
    Ok(())
}
