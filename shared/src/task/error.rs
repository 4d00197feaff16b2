//! What can be wrong with a task file.

use std::collections::HashSet;

#[derive(Debug, thiserror::Error)]
pub enum TaskError {
    #[error("{0}")]
    Syntax(String),
    #[error("unknown key `{key}`; did you mean `{nearest}`?")]
    UnknownKey { key: String, nearest: String },
    #[error("`{key}` {problem}")]
    Value { key: String, problem: String },
}

impl TaskError {
    pub fn value(key: &str, problem: impl Into<String>) -> Self {
        Self::Value { key: key.into(), problem: problem.into() }
    }
}

pub(super) fn require(holds: bool, key: &str, problem: impl Into<String>) -> Result<(), TaskError> {
    holds.then_some(()).ok_or_else(|| TaskError::value(key, problem))
}

pub(super) fn validate_names(key: &str, names: Option<&[String]>) -> Result<(), TaskError> {
    let Some(names) = names else { return Ok(()) };
    require(!names.is_empty(), key, "must not be empty")?;
    let mut seen = HashSet::new();
    match names.iter().find(|name| !seen.insert(*name)) {
        Some(name) => Err(TaskError::value(key, format!("lists {name:?} twice"))),
        None => Ok(()),
    }
}
