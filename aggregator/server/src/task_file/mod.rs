//! Reads a task file with the files that it names, and checks that the task can train.

mod model_files;
pub mod test_set;
pub mod warnings;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use covey_engine::{FitOptions, Graph, Loss, Optimizer, Table};
use covey_rounds::statistics::need_model;
use covey_shared::encoding::{MAX_LENGTH, MAX_PARAMETERS, Scale};
use covey_shared::table::MAX_DIM;
use covey_shared::task::{Calibration, Task, TaskError};
use covey_shared::weights::{Shape, Tensor};
use covey_shared::{Digest, training, weights};
use covey_store::{Blob, Fingerprint, Proposal, Provenance};
use serde_json::{Map, Value};

pub use self::model_files::{
    MAX_MODEL_BYTES, MAX_SAFETENSORS_BYTES, ModelFiles, read_limited, read_model, read_model_files,
};
use self::test_set::TestSet;
use crate::dataset::Terms;

pub(crate) const MAX_TASK_BYTES: u64 = 4 << 20;

pub struct TaskFile {
    pub task: Task,
    /// With what `train.trainable`, `train.freeze` and `train.local` say, and any tables, frozen.
    pub graph: Graph,
    pub test: Option<TestSet>,
    /// Of the model's file.
    source: Digest,
}

/// A task file of either kind that has passed its checks.
pub enum Definition {
    Model(Box<TaskFile>),
    Statistics(Box<Task>),
}

impl Definition {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || match read_task(path)?.1 {
            task if task.statistics.is_none() => {
                Ok(Self::Model(TaskFile::beside(path, task)?.into()))
            }
            task => check_statistics(&task).map(|()| Self::Statistics(task.into())),
        };
        read().with_context(|| path.display().to_string())
    }

    /// As an argument of `covey serve`.
    pub fn served(self) -> Proposal {
        match self {
            Self::Model(file) => file.served(),
            Self::Statistics(task) => {
                let fingerprint = Fingerprint::without_model(Task::clone(&task));
                propose_statistics(&task, Provenance::Served(fingerprint))
            }
        }
    }
}

impl TaskFile {
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_with(path, &Map::new())
    }

    /// As if the file had been edited as the `patch` says.
    pub fn read_with(path: &Path, patch: &Map<String, Value>) -> Result<Self> {
        let read = || {
            let task = Task::from_toml_with(text(&read_limited(path, MAX_TASK_BYTES)?)?, patch)?;
            need_model(&task)?;
            Self::beside(path, task)
        };
        read().with_context(|| path.display().to_string())
    }

    /// Reads the files that a task names, from where its own is.
    fn beside(path: &Path, task: Task) -> Result<Self> {
        let model = path.with_file_name(&task.model);
        let (files, graph) =
            read_model(&model).with_context(|| format!("`model` {}", model.display()))?;
        let test = task.test.data.as_ref().map(|data| TestSet::read(&path.with_file_name(data)));
        Self::new(task, graph, Digest::of(&files.bytes), test.transpose()?)
    }

    /// Takes the graph as its file has it, with nothing frozen.
    pub fn new(task: Task, graph: Graph, source: Digest, test: Option<TestSet>) -> Result<Self> {
        let unknown = |key, error| TaskError::value(key, format!("is wrong: {error}"));
        if let training::Loss::Named(name) = &task.train.loss {
            name.parse::<Loss>().map_err(|error| unknown("train.loss", error))?;
        }
        task.train
            .optimizer
            .parse::<Optimizer>()
            .map_err(|error| unknown("train.optimizer", error))?;

        let graph = (graph.train_only(&task.train.trainable))
            .map_err(|error| unknown("train.trainable", error))?;
        let graph =
            graph.freeze(&task.train.freeze).map_err(|error| unknown("train.freeze", error))?;
        let graph =
            graph.set_aside(&task.train.local).map_err(|error| unknown("train.local", error))?;
        let tables = Vec::from_iter(task.tables.keys().map(String::as_str));
        let graph = graph.set_tables(&tables).map_err(|error| unknown("tables", error))?;
        check_buffers(&task, &graph)?;
        let task = task.derive(&shape_of(&graph))?;
        let file = Self { task, graph, test, source };
        file.check_training()?;
        if let Some(test) = &file.test {
            test.examples(&Terms::of(&file.task, file.graph.clone())?).context("`test.data`")?;
        }
        Ok(file)
    }

    pub fn served(&self) -> Proposal {
        self.propose(Provenance::Served(self.fingerprint(&self.task)))
    }

    pub(crate) fn propose(&self, provenance: Provenance) -> Proposal {
        let Self { task, graph, test, .. } = self;
        let shape = shape_of(graph);
        let weights = Blob::new(weights::to_bytes(graph.initial_weights()));
        Proposal {
            graph: Blob::new(graph.to_bytes()),
            test: test.as_ref().map(|test| test.0.clone()),
            provenance,
            warnings: warnings::of_model(task, graph, &shape),
            ..Proposal::bare(task, shape, weights, Scale::FIRST)
        }
        .with_tables(graph.tables().iter().map(|table| table.dim))
    }

    /// `written` is the task as its file has it.
    pub(crate) fn fingerprint(&self, written: &Task) -> Fingerprint {
        Fingerprint {
            task: Box::new(written.as_written()),
            model: self.source,
            weights: Digest::of(&weights::to_bytes(self.graph.initial_weights())),
            test: self.test.as_ref().map(|test| test.0.digest),
        }
    }

    /// As a client has them, which is for a graph that is frozen already.
    pub fn fit_options(&self) -> Result<FitOptions> {
        Ok(Terms::of(&self.task, self.graph.clone())?.options)
    }

    fn check_training(&self) -> Result<()> {
        let (task, graph) = (&self.task, &self.graph);
        let (parameters, tables) = (graph.parameter_count(), graph.tables());
        for Table { name, dim, .. } in &tables {
            ensure!(
                *dim <= MAX_DIM,
                "table {name:?} has rows of {dim} values, and the limit is {MAX_DIM}"
            );
        }
        let most = if task.has_graph() { MAX_PARAMETERS } else { MAX_LENGTH };
        ensure!(
            (usize::from(tables.is_empty())..=most as usize).contains(&parameters),
            "`model` has {parameters} parameters to train, and must have between 1 and {most}"
        );
        ensure!(
            graph.initial_weights().iter().all(|weight| weight.is_finite()),
            "`model` has NaN or infinite weights"
        );

        Calibration::of(task, &shape_of(graph))?;
        if !task.has_graph() {
            return Ok(());
        }

        let options = self.fit_options()?;
        let with_rows = if tables.is_empty() { graph.clone() } else { graph.with_rows(2)? };
        (with_rows.with_local()?)
            .check_training(&options)
            .context("`model` cannot train with these `[train]` settings")?;

        covey_model::data::check(&task.data, graph, &options).map_err(anyhow::Error::msg)
    }
}

/// With no graph, any buffer of floats counts as a running statistic, so the refusal must name it.
fn check_buffers(task: &Task, graph: &Graph) -> Result<()> {
    let is_noised = !task.has_graph() && task.privacy.is_some();
    let Some(first) = graph.parameters().iter().find(|each| is_noised && each.statistic) else {
        return Ok(());
    };
    bail!(
        "noise cannot cover buffers such as {:?}, because it can make a running variance negative; \
         list those that training does not change in `train.freeze`, and the others in `train.local`",
        first.name
    )
}

pub fn shape_of(graph: &Graph) -> Shape {
    let tensors = graph.parameters().iter();
    Shape(
        tensors
            .map(|each| Tensor { range: each.range.clone(), statistic: each.statistic })
            .collect(),
    )
}

/// The runs of a task with `[statistics]` have an empty model.
pub(crate) fn propose_statistics(task: &Task, provenance: Provenance) -> Proposal {
    let (nothing, warnings) = (Blob::new(""), warnings::of_statistics(task));
    let bare = Proposal::bare(task, Shape::NONE, nothing.clone(), Scale::FIRST);
    Proposal { graph: nothing, provenance, warnings, ..bare }
}

pub(crate) fn check_statistics(task: &Task) -> Result<()> {
    Ok(Calibration::of(task, &Shape::NONE).map(drop)?)
}

pub(crate) fn parse_task(bytes: &[u8]) -> Result<Task> {
    Ok(Task::from_toml(text(bytes)?)?)
}

fn text(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).context("a task file must be UTF-8 text")
}

pub fn read_task(path: &Path) -> Result<(Vec<u8>, Task)> {
    let bytes = read_limited(path, MAX_TASK_BYTES)?;
    parse_task(&bytes).map(|task| (bytes, task))
}
