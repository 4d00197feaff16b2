//! `--set`, which changes single keys of a task's settings.

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

#[derive(clap::Args)]
pub struct Overrides {
    /// Set one key, as in train.learning_rate=0.1. No value brings back its default. Repeat for more
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
}

impl Overrides {
    /// Dotted keys make a JSON merge patch. A value is JSON, or else text.
    pub fn patch(&self) -> Result<Value> {
        let mut patch = Map::new();
        for setting in &self.set {
            let (key, value) = (setting.split_once('='))
                .with_context(|| format!("--set {setting} must be KEY=VALUE"))?;
            let (mut table, mut path) = (&mut patch, key.trim().split('.'));
            let name = path.next_back().unwrap_or_default();
            for part in path {
                let inner = table.entry(part).or_insert(json!({})).as_object_mut();
                table = inner.with_context(|| format!("--set gives `{part}` a value and keys"))?;
            }
            let value = match value.trim() {
                "" => Value::Null,
                text => serde_json::from_str(text).unwrap_or_else(|_| text.into()),
            };
            table.insert(name.into(), value);
        }
        Ok(patch.into())
    }
}
