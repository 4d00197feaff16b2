//! The simulated clients' data, and the test set on which each version is scored.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use covey_engine::{Dataset, Labels, Values};
use covey_sdk::LocalModel;
use rand::Rng;
use rand::seq::SliceRandom;
use serde::Serialize;

use super::idx::Set;
use super::partition::{self, Partition};
use super::source::{self, Pool, Terms};
use crate::task_file::TaskFile;

const USUAL_CLIENTS: usize = 100;
const USUAL_TEST_SHARE: f64 = 0.2;

#[derive(clap::Args)]
#[group(id = "population")]
pub struct Args {
    #[command(flatten)]
    source: source::Args,
    /// The test set [default: the IDX folder's, or a share of the CSV file]
    #[arg(long, value_name = "PATH")]
    test_data: Option<PathBuf>,
    /// The share of --data to hold out as the test set [default for a CSV file: 0.2]
    #[arg(long, value_name = "F", conflicts_with = "test_data")]
    test_share: Option<f64>,
    /// How many clients share the training set. Each round draws `round.clients` of them
    /// [default: 100, or one for each value of the column]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    clients: Option<u32>,
    /// How the data is split: iid, shards:N, dirichlet:A or column:NAME
    #[arg(long, value_name = "P", default_value = "iid")]
    partition: Partition,
}

pub struct Population {
    terms: Terms,
    training: Pool,
    /// The rows of each client that has any.
    clients: Vec<Vec<usize>>,
    test: Dataset,
}

#[derive(Default, Serialize)]
pub struct Score {
    /// For a loss with classes.
    pub test_accuracy: Option<f64>,
    /// The mean absolute error, for a regression.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub test_mae: Option<f64>,
}

impl Population {
    pub fn read(args: &Args, file: &TaskFile, rng: &mut impl Rng) -> Result<Self> {
        let (data, graph) = (file.task.data.clone(), file.graph.clone());
        let terms = Terms { data, graph, options: file.fit_options()? };
        let read = |path: &PathBuf, set, column| {
            let source = args.source.open(path, set)?;
            source.read(&terms, column).with_context(|| path.display().to_string())
        };
        let path = &args.source.data;
        let (training, keys) = read(path, Set::Training, args.partition.column())?;
        let mut rows: Vec<usize> = (0..training.len(&terms)).collect();
        let labels = sorting_labels(&training, &terms)?;

        let own_test = (path.is_dir() && args.test_share.is_none()).then_some(path);
        let test = match args.test_data.as_ref().or(own_test) {
            Some(path) => read(path, Set::Test, None)?.0.into_dataset(&terms)?,
            None => {
                let share = args.test_share.unwrap_or(USUAL_TEST_SHARE);
                ensure!(share > 0.0 && share < 1.0, "--test-share must be above 0 and below 1");
                rows.shuffle(rng);
                let held = rows.split_off((rows.len() as f64 * (1.0 - share)) as usize);
                training.take(&terms, &held)?
            }
        };

        let count = args.clients.map(|count| count as usize);
        let mut clients = match args.partition {
            Partition::Column(_) => partition::by_key(&rows, &keys, count),
            ref partition => {
                let has_classes = terms.options.loss.has_classes();
                ensure!(
                    has_classes || !matches!(partition, Partition::Dirichlet(_)),
                    "a dirichlet partition needs a loss with classes"
                );
                partition.deal(rows, &labels, count.unwrap_or(USUAL_CLIENTS), rng)?
            }
        };
        clients.retain(|rows| !rows.is_empty());
        Ok(Self { terms, training, clients, test })
    }

    pub fn len(&self) -> usize {
        self.clients.len()
    }

    pub fn client_data(&self, client: usize) -> Result<Dataset> {
        self.training.take(&self.terms, &self.clients[client])
    }

    pub async fn score(&self, model: &mut LocalModel) -> Result<Score> {
        let Terms { graph, options, .. } = &self.terms;
        let Some(Values::F32(labels)) = &self.test.labels else { return Ok(Score::default()) };
        let (kind, _) = graph.labels(options)?;
        let outputs = model.predict(&self.test.inputs, options.output.as_deref()).await?;
        let pairs = outputs.chunks(outputs.len() / labels.len()).zip(labels);
        let merits: Vec<f64> = (pairs.filter(|&(_, &label)| kind.allow(label)))
            .map(|(scores, &label)| match kind {
                Labels::Classes(_) => f64::from(highest(scores) == label as usize),
                Labels::Probabilities | Labels::Signs => {
                    f64::from((scores[0] > 0.0) == (label > 0.5))
                }
                Labels::Numbers | Labels::Unused => (scores[0] - label).abs().into(),
            })
            .collect();
        let mean = Some(merits.iter().sum::<f64>() / merits.len() as f64);
        Ok(match options.loss.has_classes() {
            true => Score { test_accuracy: mean, test_mae: None },
            false => Score { test_accuracy: None, test_mae: mean },
        })
    }
}

fn highest(scores: &[f32]) -> usize {
    (0..scores.len()).max_by(|&a, &b| scores[a].total_cmp(&scores[b])).unwrap_or(0)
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
