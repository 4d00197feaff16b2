//! Which objects a database may delete.
//!
//! A database that is found to differ from its blob store begins a new *generation*. Its objects
//! get names with a new prefix, and it deletes no others until the operator runs `covey reclaim`.
//! So retention goes on for what it writes itself, and what it keeps does not grow.

use serde::{Deserialize, Serialize};

use super::columns::{random_name, timestamp};

pub const STAMP_FOLDER: &str = "stamps";
const PREFIX_DIGITS: usize = 8;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Generation {
    pub prefix: String,
    /// Why it began, until the operator has said that no other copy matters.
    pub mismatch: Option<String>,
}

impl Generation {
    pub fn first(database_id: &str) -> Self {
        Self { prefix: database_id.chars().take(PREFIX_DIGITS).collect(), mismatch: None }
    }

    pub fn after(difference: &str) -> Self {
        let mismatch = Some(format!("{difference} (found at {})", timestamp()));
        Self { prefix: random_name()[..PREFIX_DIGITS].into(), mismatch }
    }

    pub fn new_name(&self) -> String {
        self.prefix.clone() + &random_name()[self.prefix.len()..]
    }

    pub fn may_delete(&self, object: &str) -> bool {
        self.mismatch.is_none() || self.has_written(object)
    }

    pub fn has_written(&self, object: &str) -> bool {
        object.rsplit('/').next().is_some_and(|name| name.starts_with(&self.prefix))
    }

    pub fn new_stamp(&self, number: i64) -> String {
        format!("{STAMP_FOLDER}/{}-{number}-{}", self.prefix, &random_name()[..16])
    }

    pub fn warning(&self) -> Option<String> {
        Some(format!(
            "the database and the blob store differ: {}. Nothing that was stored before is deleted. \
             If this is a mistake, stop the server and give it the database and the blobs that \
             belong together. If it is a restore or a failover, and no other copy is in use or \
             wanted, run `covey reclaim`",
            self.mismatch.as_ref()?
        ))
    }
}
