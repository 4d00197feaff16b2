//! The routes that list, import, export and look up the rows of a task's embedding tables.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use axum::Json;
use axum::body::Body;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use covey_engine::Graph;
use covey_shared::table::{MOST_WHOLE_BYTES, Table, parse_key, short_name};
use covey_shared::{Code, Refusal};
use covey_store::{Head, Notes, Setup, Store};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

use super::extract::{Choice, JsonBody, Name, Named, Params, read_body};
use crate::admin::replies::{Imported, Row, RowList, TableList, TableSummary, VERSION_HEADER};
use crate::admin::{compute, refusal};
use crate::http::error::{HttpError, JsonReply};
use crate::table::{Edit, Format, MAX_FILE_BYTES, Reading, Tables, file, word_key};

/// Each failed attempt means that a round committed meanwhile.
const IMPORT_ATTEMPTS: u32 = 5;
const MOST_KEYS: usize = 10_000;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct TableName {
    /// Its name in the task file
    table: String,
}

/// Of a version's tables, without `.weight`. An earlier run's are known only to its graph.
async fn names(store: &Store, setup: &Setup, head: &Head) -> Result<Vec<String>, Refusal> {
    let names = if head.run == setup.first.run || head.tables.is_none() {
        Vec::from_iter(setup.settings.tables.keys().filter(|_| head.tables.is_some()).cloned())
    } else {
        let graph_blob = store.blob(setup.name(), head.graph).await?;
        let tables = compute(move || Ok(Graph::from_bytes(&graph_blob.bytes)?.tables())).await?;
        tables.into_iter().map(|table| table.name).collect()
    };
    Ok(names.iter().map(|name| short_name(name).into()).collect())
}

impl TableName {
    async fn find(&self, store: &Store, setup: &Setup, head: &Head) -> Result<usize, Refusal> {
        let (names, wanted) = (names(store, setup, head).await?, &self.table);
        names.iter().position(|name| name == short_name(wanted)).ok_or_else(|| {
            Code::NotFound.because(format!(
                "task {:?} has no table {wanted:?}; it has {names:?}",
                setup.name()
            ))
        })
    }
}

/// List a version's embedding tables
#[utoipa::path(
    get, path = "/v1/admin/tasks/{task}/tables", params(Name, Choice),
    operation_id = "list_tables",
    responses((status = 200, description = "Its tables", body = TableList))
)]
pub async fn list(named: Named, Params(choice): Params<Choice>) -> JsonReply<TableList> {
    let (store, (setup, head)) = (named.store(), named.with_version(&choice).await?);
    let tables = Tables::rows_of(store, setup.name(), &head).await?.manifest.0;
    let tables = names(store, &setup, &head).await?.into_iter().zip(tables).map(|(name, table)| {
        TableSummary {
            name,
            dim: table.dim,
            rows: table.rows(),
            shards: table.shards.len(),
            bytes: table.bytes(),
        }
    });
    Ok(Json(TableList { version: head.version, tables: tables.collect() }))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ImportOptions {
    /// Left out: the file's bytes tell it
    #[param(inline)]
    format: Option<Format>,
    /// Hashes each line's first word to its key, with 64-bit FNV-1a
    #[serde(default)]
    words: bool,
    /// Of text without a byte-order mark, such as `windows-1252`. Left out: UTF-8
    encoding: Option<String>,
    /// Drops all other rows, and all slots
    #[serde(default)]
    replace: bool,
}

/// Import rows
///
/// They make the next version, or none does. A new key gets zeroed slots, and another keeps its own.
/// Open cohorts fail.
#[utoipa::path(
    post, path = "/v1/admin/tasks/{task}/tables/{table}", params(Name, TableName, ImportOptions),
    operation_id = "import_rows",
    request_body(content = String, description = "The file", content_type = "application/octet-stream"),
    responses((status = 201, description = "The new version", body = Imported))
)]
pub async fn import(
    named: Named,
    Path(table): Path<TableName>,
    Params(ImportOptions { format, words, encoding, replace }): Params<ImportOptions>,
    body: Body,
) -> Result<(StatusCode, Json<Imported>), HttpError> {
    let (store, bytes) = (named.store(), read_body(&named.app, body, MAX_FILE_BYTES).await?);
    let setup = named.with_model().await?;
    let (task, index) = (setup.name(), table.find(store, &setup, &setup.first).await?);
    let (own, settings) = setup.settings.tables.iter().nth(index).expect("it was found among them");
    let dim = Tables::rows_of(store, task, &setup.first).await?.manifest.0[index].dim;
    let rows = compute(move || {
        let reading = Reading { format, words, encoding: encoding.as_deref() };
        file::read(&bytes, (short_name(&table.table), dim), reading)
    })
    .await?;

    for _ in 0..IMPORT_ATTEMPTS {
        let head = store.head(task).await.map_err(refusal)?;
        if head.run != setup.first.run {
            break;
        }
        let mut tables = Tables::open(store, task, &head).await?;
        if replace {
            tables.clear(index);
        }
        let before = tables.manifest.0[index].rows();
        let edited = tables.edit(index, (own, settings), Edit::Set(&rows)).await?;
        let after = edited.map_err(|cause| Code::TooLarge.because(cause))?.rows;
        let (new, mut warnings) = (after - before, Vec::new());
        if tables.manifest.0.iter().map(Table::bytes).sum::<u64>() > MOST_WHOLE_BYTES {
            warnings.push(
                "the tables are now too large to download whole, so \
                 clients need `policy.allowShardFetch`"
                    .into(),
            );
        }
        let notes = Notes {
            note: Some(format!("imported {} rows into {own}", rows.len())),
            ..Notes::default()
        };
        if let Some(version) =
            store.import(&setup, &head, tables.finish(), &notes).await.map_err(refusal)?
        {
            tracing::info!(task, version, "imported");
            named.app.node.announce().await;
            let imported = Imported { version, imported: rows.len(), new, rows: after, warnings };
            return Ok((StatusCode::CREATED, Json(imported)));
        }
    }
    Err(Code::Conflict
        .because("the task keeps making versions; pause it first. Nothing was imported")
        .into())
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct Ending {
    /// `text`, `word2vec` or `safetensors`
    format: String,
}

/// Export a table's stored rows
#[utoipa::path(
    get, path = "/v1/admin/tasks/{task}/tables/{table}/export/{format}", params(Name, TableName, Ending, Choice),
    operation_id = "export_rows",
    responses((
        status = 200, description = "The file", content_type = "application/octet-stream",
        headers(("covey-version" = u32, description = "Which version it is"))
    ))
)]
pub async fn export(
    named: Named,
    Path(table): Path<TableName>,
    Path(ending): Path<Ending>,
    Params(choice): Params<Choice>,
) -> Result<impl IntoResponse, HttpError> {
    let format = <Format as clap::ValueEnum>::from_str(&ending.format, false)
        .map_err(|_| Code::NotFound.because("a table's format is text, word2vec or safetensors"))?;
    let (store, (setup, head)) = (named.store(), named.with_version(&choice).await?);
    let tables = Tables::rows_of(store, setup.name(), &head).await?;
    let table = tables.manifest.0[table.find(store, &setup, &head).await?].clone();
    let reads = Vec::from_iter(table.shards.iter().map(|shard| tables.blob(shard.digest)));
    let shards: Vec<_> = stream::iter(reads).buffered(8).try_collect().await?;
    let file = compute(move || file::write(&table, &shards, format)).await?;
    Ok(([(VERSION_HEADER, head.version.to_string())], file))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Keys {
    /// Up to 10,000, as text, since JSON's numbers do not hold 64 bits everywhere
    keys: Vec<String>,
    /// Hashes each to its key, as an import does
    #[serde(default)]
    words: bool,
}

/// Look rows up by key
///
/// A key that has no stored row gives the one that clients would start from.
#[utoipa::path(
    post, path = "/v1/admin/tasks/{task}/tables/{table}/lookup", params(Name, TableName, Choice),
    operation_id = "look_up_rows",
    request_body = Keys, responses((status = 200, description = "A row for each key", body = RowList))
)]
pub async fn look_up(
    named: Named,
    Path(table): Path<TableName>,
    Params(choice): Params<Choice>,
    JsonBody(Keys { keys, words }): JsonBody<Keys>,
) -> JsonReply<RowList> {
    if keys.len() > MOST_KEYS {
        return Err(Code::TooLarge.because(format!("one lookup takes {MOST_KEYS} keys")).into());
    }
    let (store, (setup, head)) = (named.store(), named.with_version(&choice).await?);
    let tables = Tables::rows_of(store, setup.name(), &head).await?;
    let table = &tables.manifest.0[table.find(store, &setup, &head).await?];
    let (mut blobs, mut rows) = (HashMap::new(), Vec::new());
    for text in keys {
        let wrong = || {
            Code::Malformed.because(format!("the key {text:?} is not a whole number of 64 bits"))
        };
        let key = if words { word_key(&text) } else { parse_key(&text).ok_or_else(wrong)? };
        let at = table.shard_of(key);
        if let (Some(shard), Entry::Vacant(entry)) = (table.shards.get(at), blobs.entry(at)) {
            entry.insert(tables.blob(shard.digest).await?);
        }
        let mut values = vec![0.0; table.dim];
        let stored = table.look_up(blobs.get(&at).map_or(&[], |blob| blob), key, &mut values);
        rows.push(Row { key: key.to_string(), stored, values });
    }
    Ok(Json(RowList { version: head.version, rows }))
}
