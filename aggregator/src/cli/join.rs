//! `covey join`: a native client.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use covey_client::{
    AbortHandle, AbortRegistration, CALLBACK, CacheStore, Client, ClientOptions, DeviceState,
    Error, Job, Progress, SessionOptions, SessionResult, TokenSource, fixed_token, is_local, lock,
};
use covey_engine::Backend;
use covey_model::data;
use covey_sdk::{Engine, Wanted};
use covey_server::access::read_text;
use covey_server::dataset::idx::Set;
use covey_server::dataset::{Source, Terms};
use covey_shared::Code;
use covey_shared::batch::HelperKey;
use covey_shared::policy::PolicyOptions;
use covey_shared::secagg::Fraction;
use covey_shared::statistics::Encoder;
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
    /// A folder for what must outlast this command, such as the privacy spent and cached models
    /// [default: the platform's state folder, or with a local server, none]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Trust the helper with this key to add the noise, and refuse any other, and tasks without one.
    /// Repeat it while one key replaces another
    #[arg(long, value_name = "KEY")]
    helper: Vec<HelperKey>,
    /// Refuse a task unless its clients or the helper add the noise for at most this epsilon [default: 10, or with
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
    /// Accept noise from the server, or from a helper that is not pinned, which nobody can check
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
    /// Report frequent strings, whose sum shows the server every string of a cohort
    #[arg(long)]
    allow_strings: bool,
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
pub fn claiming(device_state: DeviceState, source: TokenSource) -> TokenSource {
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

/// What `--data` names, until a job reads it.
struct DataFile {
    path: PathBuf,
    source: Mutex<Option<Source>>,
}

impl DataFile {
    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(Source) -> Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let source = lock(&self.source).take().context("it was read for a task that is gone");
        // Heartbeats go on while a large file is read.
        let read = tokio::task::spawn_blocking(move || read(source?)).await;
        let named = read.expect("reading does not panic").context(self.path.display().to_string());
        named.map_err(|error| Error::Data(format!("{error:#}")))
    }
}

fn add_file(source: Source, mut encoder: Encoder) -> Result<Encoder> {
    let Source::Csv { bytes, encoding, dialect } = source else {
        bail!("a task of statistics takes a CSV file, and this is a folder or holds arrays");
    };
    let (text, _) = data::decode(&bytes, encoding.as_deref()).map_err(anyhow::Error::msg)?;
    data::add_records(&mut encoder, &text, dialect)?;
    Ok(encoder)
}

/// How a session ended. One that was interrupted before it counted has no version.
struct Ending {
    rounds: u32,
    reason: String,
    version: Option<u32>,
}

/// Runs the job, and says on the way what a person at the terminal should know. `on_counted` hears
/// the phase, the version and how many rounds have counted, and may stop the job.
async fn take_part(
    client: &Client,
    task: &str,
    job: Job<'_>,
    options: &SessionOptions,
    (stop, registration): (AbortHandle, AbortRegistration),
    mut on_counted: impl FnMut(&str, u32, u32) -> Result<()> + Send,
) -> Result<Ending, Error> {
    let (mut counted, mut newest) = (0, None);
    let warn_of_ledger = || {
        if client.device_state.will_lose_ledger(task) {
            tracing::warn!("without --state-dir, the privacy spent is forgotten when this ends");
        }
    };
    let on_progress = |progress| match progress {
        Progress::Committed { version, rounds } | Progress::Uploaded { version, rounds } => {
            let is_upload = matches!(progress, Progress::Uploaded { .. });
            if is_upload && counted == 0 {
                warn_of_ledger();
            }
            (counted, newest) = (rounds, Some(version));
            let phase = if is_upload { "uploaded" } else { "committed" };
            if on_counted(phase, version, rounds).is_err() {
                stop.abort();
            }
        }
        Progress::Waiting { joined, needed } if counted == 0 => {
            eprintln!("Ready. {joined} of {needed} clients have joined.");
            warn_of_ledger();
        }
        Progress::Held { cause } if cause == "paused" => eprintln!("The task is paused. Waiting."),
        Progress::Held { cause } if cause == "last-round" => {
            eprintln!("Waiting for the next round.")
        }
        Progress::Failed { cause } => tracing::warn!("sending zeros for this round: {cause}"),
        Progress::Missed { cause } => tracing::warn!("missed a round: {cause}"),
        Progress::Offline { cause } => tracing::warn!("trying again: {cause}"),
        _ => {}
    };
    match client.run(task, job, options, registration, on_progress).await {
        Ok(SessionResult { rounds, reason, version }) => {
            Ok(Ending { rounds, reason, version: Some(version) })
        }
        Err(Error::Aborted) => {
            Ok(Ending { rounds: counted, reason: "interrupted".into(), version: newest })
        }
        Err(error) => Err(error),
    }
}

pub async fn run(args: Args, output: Output) -> Result<()> {
    let source = Mutex::new(Some(args.source.open(&args.source.data, Set::Training)?));
    let file = &DataFile { path: args.source.data, source };
    let policy = PolicyOptions {
        helpers: args.helper,
        min_clients: args.min_clients,
        min_collusion: args.min_collusion,
        max_epsilon: args.max_epsilon,
        allow_exact: args.allow_exact,
        allow_central: args.allow_central,
        allow_http: args.allow_http,
        allow_tables: args.allow_tables,
        allow_shard_fetch: args.allow_shard_fetch,
        allow_strings: args.allow_strings,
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
    let client = Client::connect(&args.url, options)?
        .with_cache(CacheStore::beside(&device_state), None)
        .with_device_state(device_state);
    let options = SessionOptions {
        rounds: if args.evaluate { Some(1) } else { args.rounds.map(NonZeroU32::get) },
        max_wait: args.max_wait,
        outlasts_pause: true,
        schema: args.schema,
        ..SessionOptions::default()
    };
    let (training, reporting) = (AbortHandle::new_pair(), AbortHandle::new_pair());
    let stops = [training.0.clone(), reporting.0.clone()];
    tokio::spawn(async move {
        tokio::signal::ctrl_c().await.map(|()| stops.iter().for_each(AbortHandle::abort))
    });

    let examples = |Wanted { data, graph, options }| async move {
        if forgets && graph.parameters().iter().any(|each| each.local) {
            tracing::warn!("without --state-dir, the local parameters are lost when this ends");
        }
        let data = data::parse(&data).map_err(|error| Error::Data(error.to_string()))?;
        let terms = Terms { data, graph, options };
        file.read(move |source| source.read(&terms, None)?.0.into_dataset(&terms)).await
    };
    let engine = Engine::new(Backend::Cpu);
    let trainer = engine.trainer(&args.task, examples, None);
    let job = if args.evaluate { Job::evaluate(trainer, None) } else { Job::train(trainer, None) };
    let on_counted = |phase: &str, version, rounds| {
        let line = json!({ "phase": phase, "version": version, "rounds": rounds });
        output.print(&line, || match phase {
            "uploaded" => format!("Uploaded the work on version {version}."),
            _ => format!("Contributed to version {version}."),
        })
    };
    let Ending { rounds, reason, version } =
        match take_part(&client, &args.task, job, &options, training, on_counted).await {
            // Only its answer to a check-in tells a client of what kind a task is.
            Err(error) if error.code() == Code::NoModel.as_str() && !args.evaluate => {
                return report(&client, &args.task, file, options, reporting, output).await;
            }
            ending => ending?,
        };
    output.print(&json!({ "rounds": rounds, "reason": reason, "version": version }), || {
        let what = if args.evaluate { "evaluations" } else { "rounds" };
        format!("Took part in {rounds} {what} ({reason}).")
    })
}

/// Reports the file once. In a later window the same records would count again.
async fn report(
    client: &Client,
    task: &str,
    file: &DataFile,
    options: SessionOptions,
    stop: (AbortHandle, AbortRegistration),
    output: Output,
) -> Result<()> {
    ensure!(
        options.rounds.is_none_or(|rounds| rounds == 1),
        "task {task:?} gathers statistics, which have no rounds; leave out --rounds, and run this \
         command once in each window"
    );
    let options = SessionOptions { rounds: Some(1), ..options };
    let job = Job::report(|encoder| file.read(|source| add_file(source, encoder)));
    let mut counted = false;
    let on_counted = |_: &str, _, _| {
        counted = true;
        Ok(())
    };
    let ending = take_part(client, task, job, &options, stop, on_counted).await;
    if counted && ending.is_err() {
        tracing::warn!("to hide this failure from the server, the client reported no records");
    }
    let Ending { reason, version: window, .. } = ending?;
    output.print(&json!({ "counted": counted, "reason": reason, "window": window }), || {
        match (counted, window.unwrap_or(0)) {
            (true, 0) => "Reported the records.".into(),
            (true, window) => format!("Reported the records in window {window}."),
            (false, _) => format!("Ended without a new report ({reason})."),
        }
    })
}
