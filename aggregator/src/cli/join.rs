//! `covey join`: a native client.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use covey_client::{
    AbortHandle, CALLBACK, Client, ClientOptions, DeviceState, Error, Job, Progress,
    SessionOptions, TokenSource, fixed_token, is_local,
};
use covey_engine::Backend;
use covey_sdk::{Engine, Wanted};
use covey_server::access::read_text;
use covey_server::dataset::Terms;
use covey_server::dataset::idx::Set;
use covey_shared::policy::PolicyOptions;
use covey_shared::secagg::Fraction;
use jsonwebtoken::dangerous::insecure_decode_claims;
use serde::Deserialize;
use serde_json::json;

use crate::data_args::DataArgs;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    /// The aggregator's URL
    url: String,
    /// The task's name
    task: String,
    #[command(flatten)]
    source: DataArgs,
    /// Stop after taking part in this many rounds [default: when the task ends]
    #[arg(long, value_name = "N")]
    rounds: Option<NonZeroU32>,
    /// Score the published or the latest version on the data, in place of training
    #[arg(long)]
    evaluate: bool,
    /// Stop after waiting this long for one round, such as 90s [default: no limit]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    max_wait: Option<Duration>,
    /// The task's `data.schema`, if it has one
    #[arg(long)]
    schema: Option<String>,
    /// A folder for what must outlast this command, such as local parameters and the privacy spent
    /// [default: the platform's state folder, or with a local server, none]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Refuse a task unless its clients add the noise for at most this epsilon [default: 10, or with
    /// a local server or --allow-exact, no limit]
    #[arg(long, value_name = "E", value_parser = positive)]
    max_epsilon: Option<f64>,
    /// Refuse a sum that may have fewer clients [default: 20, or with a local server, 3]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..))]
    min_clients: Option<u32>,
    /// Refuse a cohort that does not withstand this share colluding with the server [default: 0.05]
    #[arg(long, value_name = "SHARE", value_parser = share)]
    min_collusion: Option<Fraction>,
    /// Contribute to sums without noise, or with the server's own
    #[arg(long)]
    allow_exact: bool,
    /// Accept noise that the server adds, which nobody can check
    #[arg(long)]
    allow_central: bool,
    /// Allow http:// for a server that is not local, as on a private network
    #[arg(long)]
    allow_http: bool,
    /// Train embedding tables, whose sum shows the server the keys that a cohort touched
    #[arg(long)]
    allow_tables: bool,
    /// Fetch only the shards of them that the data needs, which the server sees
    #[arg(long, requires = "allow_tables")]
    allow_shard_fetch: bool,
    /// This client's token, from the app's back end or `covey token`
    #[arg(long, value_name = "JWT")]
    token: Option<String>,
    /// A file with the token, which is read again when the server refuses the last one
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&number| number > 0.0).ok_or("it must be a positive number")
}

fn share(text: &str) -> Result<Fraction, &'static str> {
    text.parse().ok().and_then(Fraction::new).ok_or("it must be at least 0 and below 1")
}

/// The file may be missing or empty for a moment while it is renewed, so that is tried again.
fn token_in(path: PathBuf) -> TokenSource {
    Box::new(move || {
        let token = read_text(&path).and_then(|token| match token.is_empty() {
            true => Err(std::io::Error::other("it is empty")),
            false => Ok(token),
        });
        let unread = |error| Error::Callback {
            code: CALLBACK.into(),
            message: format!("{}: {error}", path.display()),
        };
        Box::pin(std::future::ready(token.map_err(unread)))
    })
}

/// Tells the device state whose it is. The server checks the signature.
fn claiming(device_state: DeviceState, source: TokenSource) -> TokenSource {
    #[derive(Deserialize)]
    struct Claims {
        sub: String,
    }
    Box::new(move || {
        let (token, device_state) = (source(), device_state.clone());
        Box::pin(async move {
            let token = token.await?;
            let claims = insecure_decode_claims::<Claims>(&token).ok();
            device_state.claim(claims.map(|claims| claims.sub)).map(|()| token)
        })
    })
}

pub async fn run(args: Args, output: Output) -> Result<()> {
    let path = &args.source.data;
    let source = args.source.open(path, Set::Training)?;
    let policy = PolicyOptions {
        min_clients: args.min_clients,
        min_collusion: args.min_collusion,
        max_epsilon: args.max_epsilon,
        allow_exact: args.allow_exact,
        allow_central: args.allow_central,
        allow_http: args.allow_http,
        allow_tables: args.allow_tables,
        allow_shard_fetch: args.allow_shard_fetch,
        ..PolicyOptions::default()
    };
    let forgets = args.state_dir.is_none() && is_local(&args.url);
    ensure!(
        !forgets || args.max_epsilon.is_none(),
        "with a local server, --max-epsilon needs --state-dir, where the privacy spent is kept"
    );
    let device_state = match args.state_dir {
        Some(path) => DeviceState::folder(path, &args.url),
        None => DeviceState::default_for(&args.url)?,
    };
    let token = args.token_file.map(token_in).or(args.token.map(fixed_token));
    let token = token.map(|source| claiming(device_state.clone(), source));
    let options = ClientOptions { token, policy };
    let client = Client::connect(&args.url, options)?.with_device_state(device_state.clone());
    let options = SessionOptions {
        rounds: if args.evaluate { Some(1) } else { args.rounds.map(NonZeroU32::get) },
        max_wait: args.max_wait,
        outlasts_pause: true,
        schema: args.schema,
        ..SessionOptions::default()
    };

    let data = |Wanted { data, graph, options }| async move {
        if forgets && graph.parameters().iter().any(|each| each.local) {
            tracing::warn!("without --state-dir, the local parameters are lost when this ends");
        }
        let data =
            covey_model::data::parse(&data).map_err(|error| Error::Data(error.to_string()))?;
        let terms = Terms { data, graph, options };
        // Heartbeats go on while a large file is read.
        let read = move || source.read(&terms, None)?.0.into_dataset(&terms);
        let read = tokio::task::spawn_blocking(read).await.expect("reading does not panic");
        read.with_context(|| path.display().to_string())
            .map_err(|error| Error::Data(format!("{error:#}")))
    };
    let engine = Engine::new(Backend::Cpu);
    let trainer = engine.trainer(&args.task, data, None);
    let job = if args.evaluate { Job::evaluate(trainer, None) } else { Job::train(trainer, None) };
    let (stop, registration) = AbortHandle::new_pair();
    let (mut counted, mut newest, interrupt) = (0, None, stop.clone());
    tokio::spawn(async move { tokio::signal::ctrl_c().await.map(|()| interrupt.abort()) });
    let on_progress = |progress| match progress {
        Progress::Committed { version, rounds } => {
            (counted, newest) = (rounds, Some(version));
            let line = json!({ "phase": "committed", "version": version, "rounds": rounds });
            if output.print(&line, || format!("Contributed to version {version}.")).is_err() {
                stop.abort();
            }
        }
        Progress::Waiting { joined, needed } if counted == 0 => {
            eprintln!("Ready. {joined} of {needed} clients have joined.");
            if device_state.will_lose_ledger(&args.task) {
                tracing::warn!(
                    "without --state-dir, the privacy spent is forgotten when this ends"
                );
            }
        }
        Progress::Held { cause } if cause == "paused" => eprintln!("The task is paused. Waiting."),
        Progress::Failed { cause } => tracing::warn!("sending zeros for this round: {cause}"),
        Progress::Missed { cause } => tracing::warn!("missed a round: {cause}"),
        Progress::Offline { cause } => tracing::warn!("trying again: {cause}"),
        _ => {}
    };
    let (rounds, reason, version) =
        match client.run(&args.task, job, &options, registration, on_progress).await {
            Ok(result) => (result.rounds, result.reason, Some(result.version)),
            Err(Error::Aborted) => (counted, "interrupted".into(), newest),
            Err(error) => return Err(error.into()),
        };
    output.print(&json!({ "rounds": rounds, "reason": reason, "version": version }), || {
        let what = if args.evaluate { "evaluations" } else { "rounds" };
        format!("Took part in {rounds} {what} ({reason}).")
    })
}
