//! Applies a round's step or an import to one table, a shard at a time.

use std::collections::{BTreeMap, BTreeSet};

use covey_rounds::record::TableRecord;
use covey_rounds::row_optimizer;
use covey_shared::table::{Shard, Table, short_name};
use covey_shared::task::TableSettings;
use covey_shared::weights;
use covey_store::{Blob, StoreError};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::task::block_in_place;

use super::shards::{Slots, Tables};

/// An import, an export and a step of Adam each hold a whole table in memory.
const MAX_BYTES: u64 = 1 << 30;
/// Each version's manifest lists them all.
const MAX_SHARDS: usize = 100_000;
const READS_AT_ONCE: usize = 8;

#[derive(Clone, Copy)]
pub enum Edit<'a> {
    /// The rows' sums, and what makes one the mean update.
    Step(&'a BTreeMap<u64, Vec<f64>>, f64),
    /// Rows that replace any with their keys.
    Set(&'a BTreeMap<u64, Vec<f32>>),
}

impl Edit<'_> {
    fn keys(self) -> Vec<u64> {
        match self {
            Self::Step(rows, _) => rows.keys().copied().collect(),
            Self::Set(rows) => rows.keys().copied().collect(),
        }
    }
}

enum Fault {
    Full(String),
    Infinite(String),
}

/// Each row's values, and then its slots.
type Rows = BTreeMap<u64, Vec<f32>>;

struct Rewrite<'a> {
    table: &'a Table,
    settings: &'a TableSettings,
    edit: Edit<'a>,
    steps: u32,
    /// For each value.
    slots: usize,
    /// How many more new keys may be stored, and how many could not.
    spare_rows: u64,
    unstored: usize,
}

impl Rewrite<'_> {
    fn read(&self, rows: &[u8], slots: &[u8]) -> Rows {
        let (dim, count) = (self.table.dim, rows.len() / self.table.row_bytes());
        let (keys, values) = rows.split_at(count * size_of::<u64>());
        let (values, mut slots) = (weights::from_bytes(values), weights::from_bytes(slots));
        let each = dim * self.slots;
        slots.resize(count * each, 0.0);
        let row = |(at, &key)| {
            (
                u64::from_le_bytes(key),
                [&values[at * dim..][..dim], &slots[at * each..][..each]].concat(),
            )
        };
        keys.as_chunks().0.iter().enumerate().map(row).collect()
    }

    /// `keys` are those of the edit that belong among these rows.
    fn apply(&mut self, rows: &mut Rows, keys: &[u64]) -> Result<(), String> {
        let Self { table, settings, edit, steps, slots: each, .. } = *self;
        for &key in keys {
            let Some(spare_rows) = self.spare_rows.checked_sub((!rows.contains_key(&key)).into())
            else {
                self.unstored += 1;
                continue;
            };
            self.spare_rows = spare_rows;
            let row = rows.entry(key).or_insert_with(|| {
                let mut row = vec![0.0; table.dim * (1 + each)];
                table.initializer.fill(key, &mut row[..table.dim]);
                row
            });
            if let Edit::Set(given) = edit {
                let (values, slots) = row.split_at_mut(table.dim);
                values.copy_from_slice(&given[&key]);
                for (at, &value) in values.iter().enumerate() {
                    row_optimizer::import(settings, value, &mut slots[at * each..][..each]);
                }
            }
        }
        let Edit::Step(sums, factor) = edit else { return Ok(()) };
        for (key, row) in rows {
            let sum = sums.get(key);
            if sum.is_none() && !row_optimizer::coasts(settings.optimizer) {
                continue;
            }
            let (values, slots) = row.split_at_mut(table.dim);
            for (at, value) in values.iter_mut().enumerate() {
                let gradient = sum.map_or(0.0, |sum| -sum[at] * factor);
                *value = row_optimizer::next(
                    settings,
                    steps,
                    *value,
                    gradient,
                    &mut slots[at * each..][..each],
                );
            }
            if !row.iter().all(|value| value.is_finite()) {
                return Err("the mean update would make a row infinite".into());
            }
        }
        Ok(())
    }

    /// As few even shards as hold the rows, each with its blob and any slots that are not zero.
    fn write(&self, rows: Rows) -> Vec<(Shard, Blob, Option<Blob>)> {
        let (rows, dim) = (Vec::from_iter(rows), self.table.dim);
        let count = rows.len().div_ceil(self.settings.most_shard_rows(self.table.row_bytes()));
        let shard = |rows: &[(u64, Vec<f32>)]| {
            let keys = rows.iter().flat_map(|(key, _)| key.to_le_bytes());
            let values =
                rows.iter().flat_map(|(_, row)| &row[..dim]).flat_map(|value| value.to_le_bytes());
            let blob = Blob::new(Vec::from_iter(keys.chain(values)));
            let slots = Vec::from_iter(rows.iter().flat_map(|(_, row)| &row[dim..]).copied());
            let slots =
                slots.iter().any(|&slot| slot != 0.0).then(|| Blob::new(weights::to_bytes(&slots)));
            (Shard { first: rows[0].0, rows: rows.len() as u32, digest: blob.digest }, blob, slots)
        };
        rows.chunks(rows.len().div_ceil(count)).map(shard).collect()
    }
}

impl Tables<'_> {
    /// The inner error says why the edit cannot be made. A step that would overfill the table moves
    /// the rows that it has and the new ones that surely fit, so that training goes on.
    pub async fn edit(
        &mut self,
        index: usize,
        table: (&str, &TableSettings),
        edit: Edit<'_>,
    ) -> Result<Result<TableRecord, String>, StoreError> {
        let mut result = self.rewrite(index, table, edit, u64::MAX).await?;
        if let (Err(Fault::Full(_)), Edit::Step(..)) = (&result, edit) {
            let own = &self.manifest.0[index];
            let by_bytes = MAX_BYTES.saturating_sub(own.bytes()) / own.row_bytes() as u64;
            // Each new row may split a shard.
            let by_shards = MAX_SHARDS.saturating_sub(own.shards.len()) as u64;
            result = self.rewrite(index, table, edit, by_bytes.min(by_shards)).await?;
        }
        Ok(result.map_err(|(Fault::Full(cause) | Fault::Infinite(cause))| cause))
    }

    /// Stores at most `spare_rows` new keys.
    async fn rewrite(
        &mut self,
        index: usize,
        (name, settings): (&str, &TableSettings),
        edit: Edit<'_>,
        spare_rows: u64,
    ) -> Result<Result<TableRecord, Fault>, StoreError> {
        let (table, mut slots) = (&self.manifest.0[index], self.slots[index].clone());
        if slots.optimizer != Some(settings.optimizer) {
            slots = Slots { optimizer: Some(settings.optimizer), ..Slots::default() };
        }
        let is_step = matches!(edit, Edit::Step(..));
        slots.steps += u32::from(is_step);
        let each = row_optimizer::slots(settings.optimizer);
        let steps = slots.steps;
        let mut rewrite =
            Rewrite { table, settings, edit, steps, slots: each, spare_rows, unstored: 0 };

        let keys = edit.keys();
        let groups = keys.chunk_by(|&a, &b| table.shard_of(a) == table.shard_of(b));
        let groups: BTreeMap<usize, &[u64]> =
            groups.map(|keys| (table.shard_of(keys[0]), keys)).collect();
        let mut reached: BTreeSet<usize> = groups.keys().copied().collect();
        if is_step && row_optimizer::coasts(settings.optimizer) {
            reached.extend(slots.shards.keys().map(|&first| table.shard_of(first)));
        }
        let (store, task) = (self.store, self.task);
        let blob = move |digest| async move {
            let Some(digest) = digest else { return Ok(Default::default()) };
            store.blob(task, digest).await.map(|blob| blob.bytes)
        };
        let mut reads = Vec::new();
        for &at in &reached {
            let shard = table.shards.get(at);
            let own = shard.and_then(|shard| slots.shards.remove(&shard.first));
            let (rows, own) = (blob(shard.map(|shard| shard.digest)), blob(own));
            reads.push(async move { Ok::<_, StoreError>((at, rows.await?, own.await?)) });
        }

        let untouched = table.shards.iter().enumerate().filter(|(at, _)| !reached.contains(at));
        let mut shards: Vec<Shard> = untouched.map(|(_, shard)| *shard).collect();
        let (mut reads, mut made, mut written) =
            (stream::iter(reads).buffered(READS_AT_ONCE), Vec::new(), 0);
        while let Some((at, rows, own)) = reads.try_next().await? {
            let parts = block_in_place(|| {
                let mut rows = rewrite.read(&rows, &own);
                rewrite
                    .apply(&mut rows, groups.get(&at).unwrap_or(&&[][..]))
                    .map(|()| rewrite.write(rows))
            });
            let parts = match parts {
                Ok(parts) => parts,
                Err(cause) => return Ok(Err(Fault::Infinite(format!("table {name:?}: {cause}")))),
            };
            for (shard, rows, own) in parts {
                written += usize::from(table.shards.get(at) != Some(&shard));
                slots.shards.extend(own.as_ref().map(|blob| (shard.first, blob.digest)));
                made.extend([rows].into_iter().chain(own));
                shards.push(shard);
            }
        }
        drop(reads);
        shards.sort_by_key(|shard| shard.first);

        let table = Table { shards, ..*table };
        let (rows, shards) = (table.rows(), table.shards.len());
        if table.bytes() > MAX_BYTES || shards > MAX_SHARDS {
            return Ok(Err(Fault::Full(format!(
                "table {name:?} would have {rows} rows in {shards} shards, and the limits are {} MiB \
                 and {MAX_SHARDS} shards",
                MAX_BYTES >> 20
            ))));
        }
        let unstored = rewrite.unstored;
        if unstored > 0 {
            tracing::warn!(
                task,
                table = name,
                unstored,
                "the table is full, and takes no new keys"
            );
        }
        (self.manifest.0[index], self.slots[index]) = (table, slots);
        self.made.extend(made);
        Ok(Ok(TableRecord {
            name: short_name(name).into(),
            touched: keys.len(),
            rows,
            shards,
            written,
            unstored: (unstored > 0).then_some(unstored),
        }))
    }
}
