//! `--set`, which changes single keys of a task's settings.

use std::iter::successors;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

#[derive(clap::Args)]
pub struct Overrides {
    /// Set one key, as in train.learning_rate=0.1. No value brings back its default. Repeat for more
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
}

impl Overrides {
    /// Dotted keys make a JSON merge patch. A value is JSON or TOML, or else text.
    pub fn patch(&self) -> Result<Value> {
        let mut patch = Map::new();
        for setting in &self.set {
            let (key, value) = (setting.split_once('='))
                .with_context(|| format!("--set {setting} must be KEY=VALUE"))?;
            let (mut table, mut path) = (&mut patch, parts(key).into_iter());
            let name = path.next_back().unwrap_or_default();
            for part in path {
                let inner = table.entry(&part).or_insert(json!({})).as_object_mut();
                table = inner.with_context(|| format!("--set gives `{part}` a value and keys"))?;
            }
            let value = match value.trim() {
                "" => Value::Null,
                text => serde_json::from_str(text).unwrap_or_else(|_| from_toml(text)),
            };
            table.insert(name, value);
        }
        Ok(patch.into())
    }
}

/// As in TOML, a part that has a dot of its own stands in quotes.
fn parts(key: &str) -> Vec<String> {
    let Ok(table) = format!("{key} = 0").parse::<toml::Table>() else {
        return key.trim().split('.').map(String::from).collect();
    };
    let path = successors(table.iter().next(), |&(_, inner)| inner.as_table()?.iter().next());
    path.map(|(part, _)| part.clone()).collect()
}

/// No key takes a date, or a number that is not finite, so `2025-01-01` and `inf` are text.
fn from_toml(text: &str) -> Value {
    match text.parse() {
        Ok(toml::Value::Float(number)) if !number.is_finite() => text.into(),
        Ok(toml::Value::Datetime(_)) | Err(_) => text.into(),
        Ok(value) => json!(value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_json_or_toml_or_text() {
        let set = [
            "a.b=['x', 'y']",
            "a.c={ d = 1_000 }",
            "a.\"e.f\".g=30s",
            "h=2025-01-01",
            "i=",
            "j={\"k\": null}",
        ];
        let patch = Overrides { set: set.map(String::from).into() }.patch().unwrap();
        let a = json!({ "b": ["x", "y"], "c": { "d": 1000 }, "e.f": { "g": "30s" } });
        assert_eq!(patch, json!({ "a": a, "h": "2025-01-01", "i": null, "j": { "k": null } }));
    }
}
