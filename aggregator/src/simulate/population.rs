//! The simulated clients' data, and the test set on which each version is scored.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use covey_client::{Client, DeviceState};
use covey_engine::{Dataset, FitOptions, Labels, Values};
use covey_model::data::Dialect;
use covey_sdk::SharedModel;
use covey_server::dataset::idx::Set;
use covey_server::dataset::{Pool, Source, Terms};
use covey_server::task_file::TaskFile;
use covey_shared::task::Task;
use rand::Rng;
use rand::seq::SliceRandom;

use super::partition::{self, Partition};
use super::score::{Score, Scorer};
use crate::data_args::DataArgs;

const USUAL_CLIENTS: usize = 100;
const USUAL_ROUNDS: u32 = 60;
const USUAL_TEST_SHARE: f64 = 0.2;
/// Up to this many local values in all, the clients' states stay in memory.
const MOST_LOCAL_VALUES: usize = 1 << 22;

#[derive(clap::Args)]
#[group(id = "population")]
pub struct Args {
    #[command(flatten)]
    source: DataArgs,
    /// The test set [default: the IDX folder's, or a share of the file]
    #[arg(long, value_name = "PATH")]
    test_data: Option<PathBuf>,
    /// The share of --data to hold out as the test set [default for a file: 0.2]
    #[arg(long, value_name = "F", conflicts_with = "test_data")]
    test_share: Option<f64>,
    /// How many clients share the training set. Each round draws `round.clients` of them
    /// [default: 100 or a round's, whichever is more; with a helper's noise, enough for all rounds;
    /// or one for each value of the column]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    clients: Option<u32>,
    /// How the data is split: iid, shards:N, dirichlet:A or column:NAME
    #[arg(long, value_name = "P", default_value = "iid")]
    partition: Partition,
    /// A CSV file that pandas wrote, to which no other delimiter, decimal mark or encoding applies
    #[arg(long, hide = true)]
    frame: Vec<PathBuf>,
}

impl Args {
    fn read(
        &self,
        (path, set): (&PathBuf, Set),
        terms: &Terms,
        column: Option<&str>,
    ) -> Result<(Pool, Vec<String>)> {
        let read = || {
            let source = match self.source.open(path, set)? {
                Source::Csv { bytes, .. } if self.frame.contains(path) => {
                    let dialect = Dialect { delimiter: Some(','), decimal: Some('.') };
                    Source::Csv { bytes, encoding: Some("utf-8".into()), dialect }
                }
                source => source,
            };
            source.read(terms, column).with_context(|| path.display().to_string())
        };
        read().map_err(|error| covey_model::Error::Data(format!("{error:#}")).into())
    }
}

pub struct Population {
    terms: Terms,
    training: Pool,
    /// The rows of each client that has any.
    clients: Vec<Vec<usize>>,
    /// What each client keeps between its sessions.
    device_states: Vec<DeviceState>,
    test: Test,
}

enum Test {
    Common(Dataset),
    /// The rows that each client holds out, to be scored with its own local parameters.
    Own(Vec<Vec<usize>>),
}

impl Population {
    pub fn read(args: &Args, file: &TaskFile, rng: &mut impl Rng) -> Result<Self> {
        let (data, graph) = (file.task.data.clone(), file.graph.clone());
        let terms = Terms { data, graph, options: file.fit_options()? };
        let read = |path, set, column| args.read((path, set), &terms, column);
        let path = &args.source.data;
        let (training, keys) = read(path, Set::Training, args.partition.column())?;
        let mut rows: Vec<usize> = (0..training.len(&terms)).collect();
        let labels = sorting_labels(&training, &terms)?;

        let own_test = (path.is_dir() && args.test_share.is_none()).then_some(path);
        let share = args.test_share.unwrap_or(USUAL_TEST_SHARE);
        ensure!(share > 0.0 && share < 1.0, "--test-share must be above 0 and below 1");
        let is_personal = !file.task.train.local.is_empty();
        let common = match args.test_data.as_ref().or(own_test) {
            Some(path) => Some(read(path, Set::Test, None)?.0.into_dataset(&terms)?),
            None if is_personal => None,
            None => Some(training.take(&terms, &hold_out(&mut rows, share, rng))?),
        };
        if is_personal && common.is_some() {
            tracing::warn!(
                "the test set is nobody's, so it is scored with the initial local parameters; \
                 --test-share scores each client on rows of its own"
            );
        }

        let count = args.clients.map(|count| count as usize);
        let mut clients = match args.partition {
            Partition::Column(_) => partition::by_key(&rows, &keys, count),
            ref partition => {
                let has_classes = terms.options.loss.has_classes();
                ensure!(
                    has_classes || !matches!(partition, Partition::Dirichlet(_)),
                    "a dirichlet partition needs a loss with classes"
                );
                let usual = usual_clients(&file.task, rows.len());
                partition.deal(rows, &labels, count.unwrap_or(usual), rng)?
            }
        };
        // A client that is scored on rows of its own still needs one to train on.
        let tested = |rows: &[usize]| rows.len() as f64 * (1.0 - share) >= 1.0;
        clients.retain(|rows| !rows.is_empty());
        let own = |rows: &mut Vec<usize>| {
            if tested(rows) { hold_out(rows, share, rng) } else { Vec::new() }
        };
        let test =
            common.map_or_else(|| Test::Own(clients.iter_mut().map(own).collect()), Test::Common);
        let device_states = clients.iter().map(|_| DeviceState::default()).collect();
        Ok(Self { terms, training, clients, device_states, test })
    }

    /// Moves the states, which are still empty, to that folder if their local parameters are large.
    pub fn keep_states_in(&mut self, folder: &Path) -> Result<()> {
        let graph = &self.terms.graph;
        let local =
            graph.clone().with_local()?.parameter_count().saturating_sub(graph.parameter_count());
        if local.saturating_mul(self.len()) > MOST_LOCAL_VALUES {
            let state = |client: usize| DeviceState::folder(folder.join(client.to_string()), "");
            self.device_states = (0..self.len()).map(state).collect();
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.clients.len()
    }

    /// With its float inputs multiplied by `scale`.
    pub fn client_data(&self, client: usize, scale: f32) -> Result<Dataset> {
        let mut data = self.training.take(&self.terms, &self.clients[client])?;
        for (_, values) in &mut data.inputs {
            if let Values::F32(values) = values {
                values.iter_mut().for_each(|value| *value *= scale);
            }
        }
        Ok(data)
    }

    /// How many examples a client goes through in a round.
    pub fn work(&self) -> Vec<u64> {
        let FitOptions { epochs, batch_size, max_steps, .. } = self.terms.options;
        let most = max_steps.map_or(u64::MAX, |steps| steps.saturating_mul(batch_size as u64));
        self.clients.iter().map(|rows| (rows.len() as u64 * u64::from(epochs)).min(most)).collect()
    }

    pub fn device_state(&self, client: usize) -> DeviceState {
        self.device_states[client].clone()
    }

    pub async fn score(
        &self,
        reader: &Client,
        task: &str,
        shared: &mut SharedModel,
    ) -> Result<Score> {
        let mut scorer = Scorer::new(&self.terms.options, matches!(self.test, Test::Common(_)));
        let mut add = async |shared: &mut SharedModel, mut test: Dataset| {
            scorer.add(shared.for_inputs(reader, &mut test.inputs).await?, test).await
        };
        match &self.test {
            Test::Common(test) => add(shared, test.clone()).await?,
            Test::Own(held) => {
                for (rows, device_state) in
                    held.iter().zip(&self.device_states).filter(|own| !own.0.is_empty())
                {
                    shared.personalize(device_state, task).await?;
                    add(shared, self.training.take(&self.terms, rows)?).await?;
                }
            }
        }
        Ok(scorer.finish())
    }
}

/// A helper's visitors soon use up their participations, so later rounds need new ones.
fn usual_clients(task: &Task, rows: usize) -> usize {
    let round = task.round.clients as usize;
    match task.privacy.filter(|_| task.helper.is_some()) {
        Some(privacy) => {
            let turns = task.rounds.unwrap_or(USUAL_ROUNDS).div_ceil(privacy.max_participations);
            round.saturating_mul(turns as usize).min(rows).max(round)
        }
        None => USUAL_CLIENTS.max(round),
    }
}

/// Takes that share of the rows out, at random.
fn hold_out(rows: &mut Vec<usize>, share: f64, rng: &mut impl Rng) -> Vec<usize> {
    rows.shuffle(rng);
    rows.split_off((rows.len() as f64 * (1.0 - share)) as usize)
}

/// One number for each row, by which a skewed partition sorts them.
fn sorting_labels(pool: &Pool, terms: &Terms) -> Result<Vec<f32>> {
    let (kind, per_row) = terms.graph.labels(&terms.options)?;
    Ok(match pool {
        Pool::Images(examples) => {
            // One image of each label shows a label that the model lacks, before any round begins.
            let first = |label| examples.labels.iter().position(|&each| each == label);
            pool.take(terms, &(0..=u8::MAX).filter_map(first).collect::<Vec<_>>())?;
            examples.labels.iter().map(|&label| label.into()).collect()
        }
        Pool::Rows(Dataset { labels: Some(Values::F32(labels)), .. }) => {
            let is_one_hot = per_row > 1 && kind == Labels::Probabilities;
            let key = |row: &[f32]| if is_one_hot { highest(row) as f32 } else { row[0] };
            labels.chunks(per_row).map(key).collect()
        }
        Pool::Rows(_) => vec![0.0; pool.len(terms)],
    })
}

/// The first, if several are equal.
fn highest(scores: &[f32]) -> usize {
    (0..scores.len()).rev().max_by(|&a, &b| scores[a].total_cmp(&scores[b])).unwrap_or(0)
}
