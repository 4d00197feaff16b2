//! Reads a task file, with errors that name the key.

use serde_json::Value;

use super::error::require;
use super::no_graph::settle_times;
use super::{Field, HelperSettings, Learner, Schedule, TableSettings, Task, TaskError};
use crate::data::{Data, Input};
use crate::weights::Shape;

/// In bytes: the longest line that an error shows with a mark under its fault.
const SHOWN_LINE: usize = 200;
/// In characters. No known key is nearly as long, so more would only take time.
const COMPARED: usize = 64;
/// The default of `privacy.epsilon` with a helper.
const USUAL_EPSILON: f64 = 8.0;

impl Task {
    pub fn from_toml(text: &str) -> Result<Self, TaskError> {
        Self::from_table(toml::from_str(text).map_err(|error| syntax_error(text, &error))?)
    }

    pub(super) fn from_table(mut table: toml::Table) -> Result<Self, TaskError> {
        check_keys(&table)?;
        spell_out_words(&mut table);
        settle_privacy(&mut table)?;
        settle_times(&mut table);
        let mut task: Self = serde_path_to_error::deserialize(table.clone()).map_err(|error| {
            TaskError::value(
                &error.path().to_string(),
                format!("is wrong: {}", error.inner().message()),
            )
        })?;
        task.note_left_out(&table);
        task.schedule.fill(task.rounds);
        task.tables.values_mut().for_each(TableSettings::fill);
        task.validate()?;
        task.helper.iter_mut().for_each(HelperSettings::fill);
        // What a task with a model derives must wait for the model's shape.
        if task.statistics.is_some() { task.derive(&Shape::NONE) } else { Ok(task) }
    }
}

fn syntax_error(text: &str, error: &toml::de::Error) -> TaskError {
    let at = error.span().map_or(0, |span| span.start);
    let (before, after) = text.split_at_checked(at).unwrap_or_default();
    let start = before.rsplit('\n').next().unwrap_or_default();
    if start.len() + after.lines().next().map_or(0, str::len) <= SHOWN_LINE {
        return TaskError::Syntax(error.to_string().trim_end().into());
    }
    let (line, column) = (before.split('\n').count(), start.chars().count() + 1);
    let cause = error.message();
    TaskError::Syntax(format!("TOML parse error at line {line}, column {column}: {cause}"))
}

fn check_keys(table: &toml::Table) -> Result<(), TaskError> {
    // Absent options serialize as null, so the default task lists every key.
    let defaults = Task {
        data: Data { encoding: Some(String::new()), ..Data::default() },
        schedule: Schedule { applies_to: Learner::Server, ..Schedule::default() },
        privacy: Some(Default::default()),
        helper: Some(Default::default()),
        evaluate: Some(Default::default()),
        statistics: Some(Default::default()),
        ..Task::default()
    };
    let defaults = serde_json::to_value(defaults).expect("a task is plain data");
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
        if let Some(key) = value
            .as_table()
            .ok_or_else(heading)?
            .keys()
            .find(|key| name != "tables" && !section.contains_key(*key))
        {
            return Err(unknown(format!("{name}.{key}")));
        }
    }

    for (section, defaults) in [
        ("data.inputs", serde_json::json!(Input::default())),
        ("statistics.fields", serde_json::json!(Field::default())),
        ("tables", serde_json::json!(TableSettings::default())),
    ] {
        let named = section.split('.').try_fold(table, |outer, key| outer.get(key)?.as_table());
        for (name, inner) in named.into_iter().flatten() {
            let path = |key: &String| format!("{section}.{name}.{key}");
            let mut keys = inner.as_table().into_iter().flat_map(toml::Table::keys);
            if let Some(key) = keys.find(|key| defaults.get(key).is_none()) {
                known.extend(defaults.as_object().into_iter().flatten().map(|(key, _)| path(key)));
                let key = path(key);
                return Err(TaskError::UnknownKey { nearest: nearest(&key, &known), key });
            }
        }
    }
    Ok(())
}

/// Leaves a `[privacy]` if and only if the sums get noise, as they do by default with a helper.
fn settle_privacy(table: &mut toml::Table) -> Result<(), TaskError> {
    let has_helper = table.contains_key("helper");
    if has_helper {
        table.entry("privacy").or_insert(toml::Table::new().into());
    }
    let Some(toml::Value::Table(privacy)) = table.get_mut("privacy") else { return Ok(()) };
    let mechanism = privacy.get("mechanism").map(toml::Value::as_str);
    if mechanism == Some(Some("none")) {
        if let Some(key) = privacy.keys().find(|key| *key != "mechanism") {
            let problem =
                "has no effect with `privacy.mechanism = \"none\"`; remove one of the two";
            return Err(TaskError::value(&format!("privacy.{key}"), problem));
        }
        table.remove("privacy");
    } else if has_helper {
        let problem = "must be \"helper\" in a task with `[helper]`, or \"none\" for exact sums";
        require(mechanism.is_none_or(|name| name == Some("helper")), "privacy.mechanism", problem)?;
        privacy.insert("mechanism".into(), "helper".into());
        privacy.entry("max_participations").or_insert(1.into());
        if !privacy.contains_key("noise_multiplier") {
            privacy.entry("epsilon").or_insert(USUAL_EPSILON.into());
        }
    } else {
        let problem = "can be \"helper\" only in a task with `[helper]`";
        require(mechanism != Some(Some("helper")), "privacy.mechanism", problem)?;
    }
    Ok(())
}

/// Classes, categories and keys are words, but people write `[1, 2, 3]` or `[false, true]` too.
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
    for (section, key) in [("data", "classes"), ("data", "categories"), ("statistics", "keys")] {
        if let Some(words) = table.get_mut(section).and_then(|section| section.get_mut(key)) {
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
    let name = &String::from_iter(name.chars().take(COMPARED));
    let likeness = |candidate: &String| {
        let (other_section, other_name) = parts(candidate);
        strsim::jaro_winkler(name, other_name) + if section == other_section { 0.1 } else { 0.0 }
    };
    known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).cloned().unwrap_or_default()
}
