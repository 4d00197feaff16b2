//! Changes some of a task's settings, under the rules of a task file.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::derived::OF_STEP;
use super::{Task, TaskError};

/// Keys whose values suit only one choice in their table, and so go back to their defaults with
/// another. Adam at FedAvg's rate would wreck the model.
type Followers = [(&'static str, &'static [&'static str])];
const OF_SERVER: &Followers = &[("optimizer", &["learning_rate", "momentum"])];
const OF_SCHEDULE: &Followers = &[("decay", &["factor", "rounds"])];
const OF_TABLE: &Followers = &[
    ("optimizer", &["learning_rate", "momentum", "beta2", "epsilon", "beta", "l1", "l2"]),
    ("initializer", &["scale"]),
];

fn reset(table: &mut Value, patch: Option<&Value>, followers: &Followers) {
    for &(choice, keys) in followers {
        if patch.and_then(|patch| patch.get(choice)).is_some_and(|new| *new != table[choice]) {
            keys.iter().for_each(|key| table[key] = Value::Null);
        }
    }
}

/// A task that gains or loses its helper gets the mechanism that suits it, and keeps any noise.
/// The mechanism "none" takes the other keys of `[privacy]` with it.
fn reset_privacy(settings: &mut Value, patch: &Map<String, Value>) {
    let had_helper = !settings["helper"].is_null();
    let has_helper = patch.get("helper").map_or(had_helper, |helper| !helper.is_null());
    let privacy = &mut settings["privacy"];
    if has_helper != had_helper {
        match privacy.get("mechanism").and_then(Value::as_str) {
            Some("none") | None => *privacy = Value::Null,
            Some(_) => privacy["mechanism"] = Value::Null,
        }
    }
    let mechanism = patch.get("privacy").and_then(|privacy| privacy.get("mechanism"));
    if let Some(keys) =
        privacy.as_object_mut().filter(|_| mechanism.is_some_and(|new| new == "none"))
    {
        keys.values_mut().for_each(|value| *value = Value::Null);
    }
}

impl Task {
    /// Reads a task file as if it had been edited as the `patch` says, in which a null removes a key.
    pub fn from_toml_with(text: &str, patch: &Map<String, Value>) -> Result<Self, TaskError> {
        let Ok(mut table) = toml::from_str(text) else { return Self::from_toml(text) };
        // A misspelt key must not pass just because it is removed.
        let mut named = toml::Table::new();
        edit(&mut named, patch, Some(&toml::Table::new()))?;
        if let Err(error @ TaskError::UnknownKey { .. }) = Self::from_table(named) {
            return Err(error);
        }
        edit(&mut table, patch, None)?;
        Self::from_table(table)
    }

    /// Applies a JSON merge patch (RFC 7396), in which a null brings back a key's default.
    pub fn changed(&self, patch: &Map<String, Value>) -> Result<Self, TaskError> {
        let mut settings = self.stated();
        // A new rate is meant for the optimizer that the task has, even if that was derived.
        let is_patched = |(section, key): (&str, &str)| {
            patch.get(section).is_some_and(|own| own.get(key).is_some())
        };
        if OF_STEP.iter().filter_map(|path| path.split_once('.')).any(is_patched) {
            settings["server"] = serde_json::json!(self.server);
        }
        reset(&mut settings["server"], patch.get("server"), OF_SERVER);
        reset(&mut settings["schedule"], patch.get("schedule"), OF_SCHEDULE);
        for name in self.tables.keys() {
            let own = patch.get("tables").and_then(|tables| tables.get(name));
            reset(&mut settings["tables"][name], own, OF_TABLE);
        }
        reset_privacy(&mut settings, patch);
        merge(&mut settings, patch);
        drop_nulls(&mut settings);
        let table = toml::Table::deserialize(settings);
        Self::from_table(table.map_err(|error| TaskError::Syntax(error.to_string()))?)
    }
}

fn edit(
    table: &mut toml::Table,
    patch: &Map<String, Value>,
    for_null: Option<&toml::Table>,
) -> Result<(), TaskError> {
    for (key, value) in patch {
        let old = table.remove(key);
        let new = match value {
            Value::Null => for_null.cloned().map(toml::Value::Table),
            Value::Object(keys) => {
                let mut inner = old.as_ref().and_then(toml::Value::as_table).cloned();
                let is_wanted = inner.is_some() || keys.is_empty();
                edit(inner.get_or_insert_default(), keys, for_null)?;
                // Removing a key of a section that is not there does not add the section.
                inner.filter(|inner| is_wanted || !inner.is_empty()).map(toml::Value::Table)
            }
            value => Some(toml::Value::deserialize(value).map_err(|_| {
                TaskError::value(key, format!("is wrong: a task file cannot hold {value}"))
            })?),
        };
        table.extend(new.map(|new| (key.clone(), new)));
    }
    Ok(())
}

fn merge(target: &mut Value, patch: &Map<String, Value>) {
    if !target.is_object() {
        *target = Map::new().into();
    }
    for (key, value) in patch {
        match value {
            Value::Object(inner) => merge(&mut target[key], inner),
            // Kept as a value, so that a misspelt key is reported like any other.
            Value::Null if target.get(key).is_none() => target[key] = "".into(),
            value => target[key] = value.clone(),
        }
    }
}

fn drop_nulls(value: &mut Value) {
    if let Value::Object(keys) = value {
        keys.retain(|_, value| !value.is_null());
        keys.values_mut().for_each(drop_nulls);
    }
}
