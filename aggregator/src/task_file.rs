//! Reads a task file and its model from disk, and checks that the task can train.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use covey_engine::{FitOptions, Graph, Loss, Optimizer};
use covey_shared::encoding::MAX_PARAMETERS;
use covey_shared::secagg::client::Policy;
use covey_shared::task::{Task, TaskError};
use covey_shared::training;

const MAX_TASK_BYTES: u64 = 4 << 20;
const MAX_MODEL_BYTES: u64 = 512 << 20;

pub struct TaskFile {
    pub task: Task,
    /// With the parameters of `train.freeze` frozen.
    pub graph: Graph,
}

impl TaskFile {
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_unnamed(path).with_context(|| path.display().to_string())
    }

    fn read_unnamed(path: &Path) -> Result<Self> {
        let text = String::from_utf8(read_limited(path, MAX_TASK_BYTES)?)
            .context("a task file must be UTF-8 text")?;
        let task = Task::from_toml(&text)?;
        let unknown = |key, error| TaskError::value(key, format!("is wrong: {error}"));
        if let training::Loss::Named(name) = &task.train.loss {
            name.parse::<Loss>().map_err(|error| unknown("train.loss", error))?;
        }
        task.train
            .optimizer
            .parse::<Optimizer>()
            .map_err(|error| unknown("train.optimizer", error))?;

        let model = path.with_file_name(&task.model);
        let mut graph =
            read_model(&model).with_context(|| format!("`model` {}", model.display()))?;
        if !task.train.freeze.is_empty() {
            graph =
                graph.freeze(&task.train.freeze).map_err(|error| unknown("train.freeze", error))?;
        }
        let file = Self { task, graph };
        file.check_training()?;
        Ok(file)
    }

    /// What is allowed, but is probably not what the author meant.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = self.graph.warnings().to_vec();
        let (round, usual) = (&self.task.round, Policy::default().min_collusion);
        let is_weak = |clients: &u32| {
            self.task.sizing(*clients).is_some_and(|sizing| !sizing.withstands(usual))
        };
        if let Some(clients) = (round.min_clients..=round.clients).find(is_weak) {
            warnings.push(format!(
                "with this `secure.max_collusion`, clients refuse a cohort of {clients} unless the app lowers their `policy`"
            ));
        }
        let data = &self.task.data;
        if data.label.is_some() && data.features.is_none() && data.inputs.is_empty() {
            warnings.push(
                "without `data.features`, columns are read in the order of each client's file"
                    .into(),
            );
        }
        warnings
    }

    /// As a client has them, which is for a graph that is frozen already.
    pub fn fit_options(&self) -> Result<FitOptions> {
        Ok(FitOptions { freeze: Vec::new(), ..covey_sdk::fit_options(&self.task.train, 0)? })
    }

    fn check_training(&self) -> Result<()> {
        let (task, graph) = (&self.task, &self.graph);
        let parameters = graph.parameter_count();
        ensure!(
            (1..=MAX_PARAMETERS as usize).contains(&parameters),
            "`model` has {parameters} parameters to train, and must have between 1 and {MAX_PARAMETERS}"
        );
        ensure!(
            graph.initial_weights().iter().all(|weight| weight.is_finite()),
            "`model` has NaN or infinite weights"
        );

        let options = self.fit_options()?;
        graph
            .check_training(&options)
            .context("`model` cannot train with these `[train]` settings")?;

        covey_sdk::data::check(&task.data, graph, &options).map_err(anyhow::Error::msg)
    }
}

fn read_model(path: &Path) -> Result<Graph> {
    let mut beside = |name: &str| {
        read_limited(&path.with_file_name(name), MAX_MODEL_BYTES).map_err(|error| error.to_string())
    };
    Ok(Graph::from_onnx_with(&read_limited(path, MAX_MODEL_BYTES)?, &mut beside)?)
}

fn read_limited(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let file = std::fs::File::open(path)?;
    ensure!(file.metadata()?.len() <= limit, "the file is over the limit of {} MiB", limit >> 20);
    let mut bytes = Vec::new();
    file.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}
