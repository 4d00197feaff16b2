//! The JSON of the admin API's routes for embedding tables.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct TableSummary {
    pub name: String,
    /// The values in a row.
    pub dim: usize,
    /// Those that are stored: a round has changed them, or they were imported.
    pub rows: u64,
    pub shards: usize,
    /// Of a whole download.
    pub bytes: u64,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct TableList {
    pub version: u32,
    pub tables: Vec<TableSummary>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Imported {
    pub version: u32,
    /// The file's rows, those of them whose keys the table did not have, and the table's rows now.
    pub imported: usize,
    pub new: u64,
    pub rows: u64,
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Row {
    /// Unsigned, in decimal.
    pub key: String,
    /// Otherwise the values are the initializer's.
    pub stored: bool,
    pub values: Vec<f32>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct RowList {
    pub version: u32,
    pub rows: Vec<Row>,
}
