//! Reads a task file, with errors that name the key.

use serde_json::Value;

use super::{Task, TaskError};
use crate::data::Input;

impl Task {
    pub fn from_toml(text: &str) -> Result<Self, TaskError> {
        let mut table: toml::Table = toml::from_str(text)
            .map_err(|error| TaskError::Syntax(error.to_string().trim_end().into()))?;
        if table.contains_key("privacy") {
            let problem = "is not supported: this release masks updates but adds no noise";
            return Err(TaskError::value("privacy", problem));
        }
        check_keys(&table)?;
        spell_out_words(&mut table);
        let task: Self = serde_path_to_error::deserialize(table).map_err(|error| {
            TaskError::value(
                &error.path().to_string(),
                format!("is wrong: {}", error.inner().message()),
            )
        })?;
        task.validate()?;
        Ok(task)
    }
}

fn check_keys(table: &toml::Table) -> Result<(), TaskError> {
    // Absent options serialize as null, so the default task lists every key.
    let defaults = serde_json::to_value(Task::default()).expect("a task is plain data");
    let mut known = Vec::new();
    for (name, value) in defaults.as_object().into_iter().flatten() {
        known.push(name.clone());
        known.extend(
            value.as_object().into_iter().flatten().map(|(key, _)| format!("{name}.{key}")),
        );
    }

    let unknown = |key: String| TaskError::UnknownKey { nearest: nearest(&key, &known), key };
    for (name, value) in table {
        let Value::Object(section) = defaults.get(name).ok_or_else(|| unknown(name.clone()))?
        else {
            continue;
        };
        let heading =
            || TaskError::value(name, format!("must be a table, under the heading [{name}]"));
        if let Some(key) =
            value.as_table().ok_or_else(heading)?.keys().find(|key| !section.contains_key(*key))
        {
            return Err(unknown(format!("{name}.{key}")));
        }
    }

    let inputs = table.get("data").and_then(|data| data.get("inputs")?.as_table());
    let defaults = serde_json::json!(Input::default());
    for (name, input) in inputs.into_iter().flatten() {
        let path = |key: &String| format!("data.inputs.{name}.{key}");
        let mut keys = input.as_table().into_iter().flat_map(toml::Table::keys);
        if let Some(key) = keys.find(|key| defaults.get(key).is_none()) {
            known.extend(defaults.as_object().into_iter().flatten().map(|(key, _)| path(key)));
            let key = path(key);
            return Err(TaskError::UnknownKey { nearest: nearest(&key, &known), key });
        }
    }
    Ok(())
}

/// Classes and categories are words, but people write `[1, 2, 3]` or `[false, true]` too.
fn spell_out_words(table: &mut toml::Table) {
    fn spell_out(value: &mut toml::Value) {
        match value {
            toml::Value::Table(lists) => lists.iter_mut().for_each(|(_, list)| spell_out(list)),
            toml::Value::Array(words) => words.iter_mut().for_each(spell_out),
            toml::Value::Integer(number) => *value = number.to_string().into(),
            toml::Value::Boolean(truth) => *value = truth.to_string().into(),
            _ => {}
        }
    }
    for key in ["classes", "categories"] {
        if let Some(words) = table.get_mut("data").and_then(|data| data.get_mut(key)) {
            spell_out(words);
        }
    }
}

/// The last part counts most, so that a key under the wrong heading finds its place. Of equally
/// good ones, `[server]` keys lose to the far more common `[train]` keys by coming earlier.
fn nearest(key: &str, known: &[String]) -> String {
    fn parts(key: &str) -> (&str, &str) {
        key.rsplit_once('.').unwrap_or(("", key))
    }
    let key = key.to_lowercase();
    let (section, name) = parts(&key);
    let likeness = |candidate: &String| {
        let (other_section, other_name) = parts(candidate);
        strsim::jaro_winkler(name, other_name) + if section == other_section { 0.1 } else { 0.0 }
    };
    known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).cloned().unwrap_or_default()
}
