//! A task whose model is a safetensors file. Its clients train with a loop of their own, of which
//! the server knows nothing.

use super::error::require;
use super::{Task, TaskError};
use crate::data::Data;
use crate::evaluation::Scoring;
use crate::training::Loss;

/// In place of the defaults that suit a page. A fit takes many minutes, and a client is silent while
/// it masks a large update.
const TIMES: [(&str, &str); 2] = [("deadline", "1h"), ("step_timeout", "1m")];

fn is_safetensors(path: &str) -> bool {
    path.to_lowercase().ends_with(".safetensors")
}

/// Gives a task file with no graph the times that it leaves out.
pub(super) fn settle_times(table: &mut toml::Table) {
    if table.get("model").and_then(toml::Value::as_str).is_some_and(is_safetensors)
        && let toml::Value::Table(round) = table.entry("round").or_insert(toml::Table::new().into())
    {
        for (key, time) in TIMES {
            round.entry(key).or_insert(time.into());
        }
    }
}

impl Task {
    /// False if `model` is a safetensors file, which only Python clients can train.
    pub fn has_graph(&self) -> bool {
        !is_safetensors(&self.model)
    }

    /// The classes that evaluation counts where no graph tells them, and 0 for a loss that has none.
    pub fn stated_classes(&self) -> u32 {
        let Loss::Named(loss) = &self.train.loss else { return 0 };
        match (loss.as_str(), &self.data.classes) {
            ("mse" | "mae", _) => 0,
            (_, None) => Scoring::UNKNOWN_CLASSES,
            ("binary-cross-entropy", _) => 2,
            (_, Some(classes)) => classes.len() as u32,
        }
    }

    pub(super) fn validate_no_graph(&self) -> Result<(), TaskError> {
        if self.has_graph() {
            return Ok(());
        }
        let because = |reason| format!("does not apply to a task with no graph, {reason}");
        let unscored = "which the server cannot run; use `[evaluate]`";
        require(self.test.data.is_none(), "test.data", because(unscored))?;
        require(self.tables.is_empty(), "tables", because("whose embeddings train whole"))?;

        let Data { classes, schema, .. } = self.data.clone();
        let [given, used] = [&self.data, &Data { classes, schema, ..Data::default() }]
            .map(|data| serde_json::json!(data));
        let mut keys = given.as_object().into_iter().flatten();
        if let Some((key, _)) = keys.find(|(key, value)| used[key] != **value) {
            let problem = because("whose clients read their own data");
            return Err(TaskError::value(&format!("data.{key}"), problem));
        }
        require(self.stated_classes() != 1, "data.classes", "must list two or more classes")
    }
}
