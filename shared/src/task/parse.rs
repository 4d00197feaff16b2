//! Reads a task file, with errors that name the key.

use serde_json::Value;

use super::{Task, TaskError};

impl Task {
    pub fn from_toml(text: &str) -> Result<Self, TaskError> {
        let table: toml::Table = toml::from_str(text)
            .map_err(|error| TaskError::Syntax(error.to_string().trim_end().into()))?;
        if table.contains_key("privacy") {
            let problem = "is not supported: this release masks updates but adds no noise";
            return Err(TaskError::value("privacy", problem));
        }
        check_keys(&table)?;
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
    Ok(())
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
