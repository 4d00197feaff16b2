//! The rules on a task's `[data]`.

use std::collections::HashSet;

use super::validate::require;
use super::{Task, TaskError};

const MAX_SCHEMA: usize = 256;

impl Task {
    pub(super) fn validate_data(&self) -> Result<(), TaskError> {
        let data = &self.data;
        for (key, numbers) in
            [("data.scale", data.scale.as_slice()), ("data.offset", data.offset.as_slice())]
        {
            require(
                !numbers.is_empty() && numbers.iter().all(|&x| (x as f32).is_finite()),
                key,
                "must hold finite numbers",
            )?;
        }
        for (key, names) in [("data.features", &data.features), ("data.classes", &data.classes)] {
            let mut seen = HashSet::new();
            if let Some(name) = names.iter().flatten().find(|name| !seen.insert(*name)) {
                return Err(TaskError::value(key, format!("lists {name:?} twice")));
            }
        }
        let schema = data.schema.as_deref().unwrap_or_default();
        require(
            schema.len() <= MAX_SCHEMA,
            "data.schema",
            format!("must be at most {MAX_SCHEMA} bytes"),
        )
    }
}
