//! A task's embedding tables on the server: their shards and slots at one version, and the change
//! that makes the next. Only the shards that a change reaches are read or written.

pub(crate) mod file;
mod format;
mod rewrite;
mod shards;
#[cfg(test)]
mod tests;
mod text;

use covey_rounds::record::TableRecord;
use covey_shared::encoding::Aggregate;
use covey_store::{Head, Store, StoreError, StoredTask, TableChange};

pub use self::format::{Format, MAX_FILE_BYTES};
pub(crate) use self::format::{Reading, word_key};
pub(crate) use self::rewrite::Edit;
pub(crate) use self::shards::Tables;

/// Moves the rows of the latest version by a round's mean update. The inner error fails the round.
pub(crate) async fn step(
    store: &Store,
    stored: &StoredTask,
    head: &Head,
    aggregate: &Aggregate,
) -> Result<Result<(Option<TableChange>, Vec<TableRecord>), String>, StoreError> {
    // The dense step fails a round that has no weight, and says why.
    if head.tables.is_none() || aggregate.weight <= 0.0 {
        return Ok(Ok((None, Vec::new())));
    }
    // FedNova: each client has divided its update by its steps, and this has their mean.
    let factor = aggregate.steps.map_or(1.0, |steps| steps / aggregate.weight) / aggregate.weight;
    let (mut tables, mut records) = (Tables::open(store, stored.name(), head).await?, Vec::new());
    for (index, ((name, settings), sums)) in
        stored.task.tables.iter().zip(&aggregate.tables).enumerate()
    {
        match tables.edit(index, (name, settings), Edit::Step(&sums.rows, factor)).await? {
            Ok(record) => records.push(record),
            Err(cause) => return Ok(Err(cause)),
        }
    }
    Ok(Ok((Some(tables.finish()), records)))
}
