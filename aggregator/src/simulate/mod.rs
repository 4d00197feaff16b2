//! `covey simulate`: the real server and real clients over loopback, drawn anew for each round.

mod machine;
mod model_file;
mod partition;
mod piped;
mod population;
mod rounds;
mod score;
mod session;
mod timeline;

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use covey_model::state_dict::Format;
use covey_server::task_file::TaskFile;
use covey_server::{Server, reserve_connections};
use covey_shared::secagg::Fraction;
use covey_shared::task::{HelperSettings, Mode, Task};
use covey_store::{Location, Store};
use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::{Map, Value};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};

use self::machine::{Machine, visitors_online};
use self::model_file::ModelFile;
use self::population::Population;
use self::rounds::Simulation;
use self::session::PATIENCE;
use self::timeline::Pace;
use crate::overrides::Overrides;

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "TASK.toml")]
    task: PathBuf,
    #[command(flatten)]
    overrides: Overrides,
    /// Write the last version to this file: .onnx or .safetensors
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    population: population::Args,
    #[command(flatten)]
    timeline: timeline::Args,
    /// The share of each cohort that leaves just before the upload
    #[arg(long, value_name = "F", default_value_t = 0.0)]
    dropout: f64,
    /// In every Nth round, one client's features are --outlier-scale times too large
    #[arg(long, value_name = "N")]
    outlier_every: Option<NonZeroU32>,
    #[arg(long, value_name = "F", default_value_t = 255.0, requires = "outlier_every")]
    outlier_scale: f32,
    /// Seeds the split, the speeds, the draws and the order of examples, and never a secret
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
    /// Stop after this many rounds [default: the task's `rounds`, or until interrupted]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// Answer to the Python package, and stop with it
    #[arg(long, hide = true)]
    piped: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let is_piped = args.piped;
    let result = tokio::task::spawn_blocking(move || run_to_end(args)).await?;
    result.inspect_err(|error| {
        if is_piped {
            piped::print_error(error);
        }
    })
}

fn run_to_end(args: Args) -> Result<()> {
    let output = args.output.clone().map(ModelFile::new).transpose()?;
    let mut file = TaskFile::read_with(&args.task, &patch(&args.overrides)?)?;
    let task = &mut file.task;
    task.rounds = args.rounds.or(task.rounds);
    if args.piped {
        piped::limit_rounds(task);
    }
    (task.round.deadline, task.round.step_timeout) = (PATIENCE, PATIENCE);
    // A helper of its own, so that no made-up batch reaches the one that the task names.
    task.helper = task.helper.take().map(|_| HelperSettings::default());
    let dropout = check_dropout(task, args.dropout)?;
    ensure!(args.outlier_scale.is_finite(), "--outlier-scale must be a finite number");
    let pace = pace(task, args.timeline.over_select)?;
    // Both ends of each connection are in this process, the pool keeps spares, and a client has a file.
    let online =
        if task.helper.is_some() { visitors_online() } else { pace.at_once.max(pace.clients) };
    reserve_connections(4 * online as u64)?;

    let mut rng = StdRng::seed_from_u64(args.seed);
    let mut population = Population::read(&args.population, &file, &mut rng)?;
    let (wanted, with_data) = (pace.clients, population.len());
    ensure!(
        with_data >= wanted,
        "`round.clients` takes {wanted} a round, and the split leaves only {with_data} clients with \
         data; lower `round.clients`, or split the data among more"
    );
    let durations = args.timeline.durations(&population.work(), &mut rng)?;
    let timeline = args.timeline.timeline(durations, pace);
    if pace.max_staleness.is_some() {
        // The timeline limits how many train. To the server, so do those that wait for their turn.
        file.task.round.concurrency = Some(with_data as u32);
    }

    let (folder, runtime) = (tempfile::tempdir()?, Runtime::new()?);
    population.keep_states_in(&folder.path().join("clients"))?;
    let work = async {
        let mut interrupts = signal(SignalKind::interrupt())?;
        let store = Store::open(&Location::folder(folder.path())).await?;
        covey_server::admin::register(&store, &file.served(), Default::default()).await?;
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let (task, url) = (file.task, format!("http://{}", listener.local_addr()?));
        let server = Server::alone(&store).await?;
        let mut simulation = Simulation {
            machine: Machine::new(url, task.helper.is_some())?.into(),
            rescales: server.rescales(),
            population: Arc::new(population),
            outlier: args.outlier_every.zip(Some(args.outlier_scale)),
            last_round: 0,
            task,
            store,
            timeline,
            dropout,
            rng,
        };
        if args.piped {
            piped::print_start(&simulation.task, folder.path())?;
        }
        tokio::select! {
            result = simulation.run() => result?,
            result = server.run(listener) => result?,
            _ = interrupts.recv() => {}
            () = piped::told_to_stop(), if args.piped => {}
        }
        save(&simulation, output, args.piped).await
    };
    let result = runtime.block_on(work);
    // A write that was still under way would make the folder again once it is removed.
    runtime.shutdown_timeout(Duration::from_secs(10));
    result
}

/// As for `covey task`, a path after --set is from the current folder.
fn patch(overrides: &Overrides) -> Result<Map<String, Value>> {
    let mut patch = overrides.patch()?;
    for key in ["/model", "/test/data"] {
        if let Some(Value::String(path)) = patch.pointer_mut(key).filter(|path| *path != "") {
            *path = std::path::absolute(Path::new(path))?.to_string_lossy().into();
        }
    }
    Ok(serde_json::from_value(patch)?)
}

/// Gives out the version of the last round that was printed.
async fn save(simulation: &Simulation, output: Option<ModelFile>, is_piped: bool) -> Result<()> {
    let Simulation { store, task, last_round, .. } = simulation;
    let bytes = |format| model_file::bytes(store, task, *last_round, format);
    match output {
        Some(file) if *last_round > 0 => file.write(&bytes(file.format).await?)?,
        Some(file) => {
            tracing::warn!("no round has ended, so {} is not written", file.path.display())
        }
        None => {}
    }
    if is_piped {
        piped::print_state_dict(&bytes(Format::Safetensors).await?)?;
    }
    Ok(())
}

fn pace(task: &Task, over_select: bool) -> Result<Pace> {
    let round = &task.round;
    let max_staleness = (round.mode == Mode::Async).then_some(round.max_staleness);
    ensure!(!over_select || max_staleness.is_none(), "--over-select is for synchronous rounds");
    ensure!(!over_select || task.helper.is_none(), "--over-select is for tasks without `[helper]`");
    let at_once =
        if over_select || max_staleness.is_some() { round.places() } else { round.clients };
    let max_participations = task.privacy.map_or(u32::MAX, |privacy| privacy.max_participations);
    Ok(Pace {
        clients: round.clients as usize,
        at_once: at_once as usize,
        max_staleness,
        max_participations,
    })
}

fn check_dropout(task: &Task, share: f64) -> Result<Fraction> {
    let dropout = Fraction::new(share).context("--dropout must be at least 0 and below 1")?;
    if task.helper.is_some() {
        let reason = "where a visitor who leaves before its upload costs the round nothing";
        ensure!(share == 0.0, "--dropout does not apply with `[helper]`, {reason}");
        return Ok(dropout);
    }
    let mut members = 0;
    while members < task.round.clients {
        let cohort = task.round.next_cohort(members);
        let sizing = task.sizing(cohort).expect("a valid task has a graph for each size");
        let spare = cohort - sizing.min_survivors();
        ensure!(
            dropout.ceil_of(cohort) <= spare,
            "--dropout {share} is too high: with its `secure.max_dropout`, the task's cohort of {cohort} can lose {spare}"
        );
        members += cohort;
    }
    Ok(dropout)
}
