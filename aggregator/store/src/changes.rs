//! The transactions by which an operator changes a task. Those that its host must act on raise its
//! epoch, which also fences off a commit that the host is about to make.

use covey_shared::Digest;
use covey_shared::task::Task;

use super::batches::fail_unfinished;
use super::cohorts::{cohort_ids, fail_cohorts};
use super::columns::{from_json, random_name, to_json};
use super::error::damaged;
use super::history::set_notes;
use super::objects::insert_blobs;
use super::pool::Transaction;
use super::retention::mark_blobs;
use super::runs::{Runs, end_run, insert_run, name_schema};
use super::tasks::{adopt_settings, note_change};
use super::versions::{Origin, insert_version};
use super::{
    Blob, Fingerprint, Head, NewBlob, Notes, Proposal, Provenance, Store, StoreError, StoredSum,
    StoredTask, TableChange, shards, windows,
};

/// What a change builds on. The change fails if the settings or the run have moved on since.
pub struct Setup {
    pub stored: StoredTask,
    /// The newest, which may still wait for a round to end.
    pub settings: Task,
    /// The version that the current run began with.
    pub first: Head,
    pub test: Option<Digest>,
    pub served: Option<Fingerprint>,
    pub sent: Option<Fingerprint>,
}

impl Setup {
    pub fn name(&self) -> &str {
        self.stored.name()
    }
}

impl Store {
    pub async fn setup(&self, name: &str) -> Result<Option<Setup>, StoreError> {
        type Row = (String, Option<String>, Option<String>, Option<String>);
        let select = "SELECT COALESCE(next_definition, definition), test, served_file, sent_file \
                      FROM tasks WHERE name = $1";
        let row: Option<Row> =
            sqlx::query_as(select).bind(name).fetch_optional(&self.database).await?;
        let (Some((settings, test, served, sent)), Some(stored)) = (row, self.task(name).await?)
        else {
            return Ok(None);
        };
        let first = self.made_by(name, self.head(name).await?.run, 0).await?;
        Ok(Some(Setup {
            stored,
            settings: from_json(&settings)?,
            first: first.ok_or(StoreError::Superseded)?,
            test: test.map(|digest| digest.parse().map_err(damaged)).transpose()?,
            served: served.as_deref().map(from_json).transpose()?,
            sent: sent.as_deref().map(from_json).transpose()?,
        }))
    }

    /// Returns whether the name was free.
    pub async fn create(&self, proposal: &Proposal) -> Result<bool, StoreError> {
        let (name, id, (head, mut blobs)) = (&proposal.task.name, random_name(), proposal.start());
        self.write(&id, &mut blobs).await?;
        let mut transaction = self.database.begin().await?;
        let insert = "INSERT INTO tasks (name, id, definition, shape) VALUES ($1, $2, $3, $4) \
                      ON CONFLICT DO NOTHING";
        let insert = sqlx::query(insert).bind(name).bind(id).bind(to_json(&proposal.task));
        let insert = insert.bind(to_json(&proposal.shape));
        if insert.execute(&mut *transaction).await?.rows_affected() == 0 {
            transaction.rollback().await?;
            self.discard(blobs.iter().map(|blob| blob.object().into()).collect()).await;
            return Ok(false);
        }
        insert_blobs(&mut transaction, name, &blobs).await?;
        insert_version(&mut transaction, name, &head, Origin::Start).await?;
        insert_run(&mut transaction, name, &head, &proposal.task.data).await?;
        set_files(&mut transaction, proposal).await?;
        note_change(&mut transaction).await?;
        transaction.commit().await?;
        Ok(true)
    }

    /// The settings take effect between rounds. The proposal's model is not used.
    pub async fn update(&self, setup: &Setup, proposal: &Proposal) -> Result<(), StoreError> {
        let test = proposal.test.iter().filter(|test| Some(test.digest) != setup.test);
        let mut blobs: Vec<NewBlob> = test.cloned().map(NewBlob::from).collect();
        self.write(&setup.stored.id, &mut blobs).await?;
        let (mut transaction, latest) = self.begin_from(setup).await?;
        insert_blobs(&mut transaction, setup.name(), &blobs).await?;
        set_files(&mut transaction, proposal).await?;
        if let (None, Some(schema)) = (&setup.settings.data.schema, &proposal.task.data.schema) {
            // Right after a restart it is the new model's alone.
            let since = if latest.version == setup.first.version { latest.run } else { 1 };
            name_schema(&mut transaction, setup.name(), since, schema).await?;
        }
        if proposal.task != setup.settings {
            let update = sqlx::query("UPDATE tasks SET next_definition = $2 WHERE name = $1");
            let update = update.bind(setup.name()).bind(to_json(&proposal.task));
            update.execute(&mut *transaction).await?;
            adopt_settings(&mut transaction, setup.name()).await?;
        }
        Ok(transaction.commit().await?)
    }

    /// An update that gives `[data]` another meaning, which the run's first version takes at once.
    /// Returns false, having changed nothing, if the run has more versions or that one is published.
    pub async fn redefine(&self, setup: &Setup, proposal: &Proposal) -> Result<bool, StoreError> {
        let (name, first, task) = (setup.name(), setup.first, &proposal.task);
        let data = Blob::new(task.data.to_json());
        let blobs = [&data].into_iter().chain(&proposal.test).cloned();
        let mut blobs = Vec::from_iter(blobs.map(NewBlob::from));
        self.write(&setup.stored.id, &mut blobs).await?;
        let (mut transaction, latest) = self.begin_from(setup).await?;
        let published = Runs::read(&mut transaction, name).await?.published();
        if latest.version != first.version || published == Some(first.version) {
            transaction.rollback().await?;
            self.discard(blobs.iter().map(|blob| blob.object().into()).collect()).await;
            return Ok(false);
        }
        let sums = void_all(&mut transaction, name, "the task's [data] was changed").await?;
        insert_blobs(&mut transaction, name, &blobs).await?;
        let update = "UPDATE versions SET data = $3, score = NULL WHERE task = $1 AND version = $2";
        let update = sqlx::query(update).bind(name).bind(i64::from(first.version));
        update.bind(data.digest.to_string()).execute(&mut *transaction).await?;
        insert_run(&mut transaction, name, &first, &task.data).await?;
        let update = "UPDATE tasks SET definition = $2, next_definition = NULL WHERE name = $1";
        sqlx::query(update).bind(name).bind(to_json(task)).execute(&mut *transaction).await?;
        set_files(&mut transaction, proposal).await?;
        transaction.commit().await?;
        self.discard(sums).await;
        self.clear_reports(&setup.stored).await;
        Ok(true)
    }

    /// Notes a file whose settings the task has had already.
    pub async fn remember(&self, setup: &Setup, file: &Provenance) -> Result<(), StoreError> {
        let mut transaction = self.begin_on(&setup.stored).await?;
        set_provenance(&mut transaction, setup.name(), file).await?;
        Ok(transaction.commit().await?)
    }

    /// Begins the next run. The versions and records of earlier ones stay.
    pub async fn restart(&self, setup: &Setup, proposal: &Proposal) -> Result<(), StoreError> {
        let (name, (head, mut blobs)) = (setup.name(), proposal.start());
        self.write(&setup.stored.id, &mut blobs).await?;
        let (mut transaction, latest) = self.begin_from(setup).await?;
        let sums = void_all(&mut transaction, name, "the task was restarted").await?;
        let update =
            "UPDATE tasks SET definition = $2, next_definition = NULL, shape = $3 WHERE name = $1";
        let update = sqlx::query(update).bind(name).bind(to_json(&proposal.task));
        update.bind(to_json(&proposal.shape)).execute(&mut *transaction).await?;
        if proposal.task.statistics.is_some() {
            windows::reopen(&mut transaction, name).await?;
        }
        end_run(&mut transaction, &setup.stored, latest.run).await?;
        let head = Head { version: latest.version + 1, run: latest.run + 1, ..head };
        shards::end_all(&mut transaction, name, head.version).await?;
        insert_blobs(&mut transaction, name, &blobs).await?;
        insert_version(&mut transaction, name, &head, Origin::Start).await?;
        insert_run(&mut transaction, name, &head, &proposal.task.data).await?;
        set_files(&mut transaction, proposal).await?;
        transaction.commit().await?;
        self.discard(sums).await;
        self.clear_reports(&setup.stored).await;
        Ok(())
    }

    /// Gives the new version, or as the error the latest one, if that is not `if_version`.
    pub async fn push(
        &self,
        setup: &Setup,
        weights: Blob,
        notes: &Notes,
        if_version: Option<u32>,
    ) -> Result<Result<u32, u32>, StoreError> {
        let (name, data) = (setup.name(), Blob::new(setup.settings.data.to_json()));
        let head = Head {
            data: data.digest,
            weights: weights.digest,
            quantized: None,
            optimizer: None,
            ..setup.first
        };
        let mut blobs = [data, weights].map(NewBlob::from);
        self.write(&setup.stored.id, &mut blobs).await?;
        let (mut transaction, latest) = self.begin_from(setup).await?;
        if if_version.is_some_and(|expected| expected != latest.version) {
            return Ok(Err(latest.version));
        }
        let sums = void_round(&mut transaction, name, "a model was pushed").await?;
        let Head { round, tables, slots, .. } = latest;
        // The size of the updates to other weights says little about these.
        let head = Head {
            version: latest.version + 1,
            round,
            tables,
            slots,
            scale: latest.scale.afresh(),
            ..head
        };
        insert_blobs(&mut transaction, name, &blobs).await?;
        insert_version(&mut transaction, name, &head, Origin::Push).await?;
        mark_blobs(&mut transaction, name, &head).await?;
        set_notes(&mut transaction, name, head.version, notes).await?;
        transaction.commit().await?;
        self.discard(sums).await;
        self.clear_reports(&setup.stored).await;
        Ok(Ok(head.version))
    }

    /// Makes a version that differs from `base` in its tables alone, if that is still the latest.
    pub async fn import(
        &self,
        setup: &Setup,
        base: &Head,
        mut change: TableChange,
        notes: &Notes,
    ) -> Result<Option<u32>, StoreError> {
        change.write(self, &setup.stored.id).await?;
        self.mend(&setup.stored, &change.unchanged).await?;
        let (name, (mut transaction, latest)) = (setup.name(), self.begin_from(setup).await?);
        if latest.version != base.version {
            return Ok(None);
        }
        let sums = void_round(&mut transaction, name, "rows were imported").await?;
        // The size of the updates to other rows says little about these.
        let head = change.onto(Head {
            version: latest.version + 1,
            scale: latest.scale.afresh(),
            ..latest
        });
        insert_version(&mut transaction, name, &head, Origin::Import).await?;
        change.insert(&mut transaction, name, head.version).await?;
        set_notes(&mut transaction, name, head.version, notes).await?;
        transaction.commit().await?;
        self.discard(sums).await;
        self.clear_reports(&setup.stored).await;
        Ok(Some(head.version))
    }

    pub async fn set_paused(&self, task: &StoredTask, paused: bool) -> Result<(), StoreError> {
        let update =
            "UPDATE tasks SET paused = $2, epoch = epoch + 1 WHERE id = $1 AND paused <> $2";
        let update = sqlx::query(update).bind(&task.id).bind(i64::from(paused));
        let mut transaction = self.database.begin().await?;
        update.execute(&mut *transaction).await?;
        note_change(&mut transaction).await?;
        Ok(transaction.commit().await?)
    }

    pub async fn delete(&self, task: &StoredTask) -> Result<(), StoreError> {
        let mut transaction = self.begin_on(task).await?;
        transaction.allow_slow_queries();
        let select = "SELECT sum FROM cohorts WHERE task = $1 AND state = 'summed'";
        let select = sqlx::query_scalar::<_, String>(select).bind(task.name());
        let sums = select.fetch_all(&mut *transaction).await?;
        let object = |sum: &String| from_json(sum).map(|sum: StoredSum| sum.object);
        let mut objects: Vec<String> = sums.iter().map(object).collect::<Result<_, _>>()?;
        let select = "SELECT object FROM blobs WHERE task = $1 UNION ALL \
                      SELECT object FROM packs JOIN batches ON id = batch WHERE task = $1";
        let select = sqlx::query_scalar::<_, String>(select);
        objects.extend(select.bind(task.name()).fetch_all(&mut *transaction).await?);
        let delete = sqlx::query("DELETE FROM tasks WHERE id = $1");
        delete.bind(&task.id).execute(&mut *transaction).await?;
        // Last, since every other task's changes wait for this lock, and the rows may be millions.
        note_change(&mut transaction).await?;
        transaction.commit().await?;
        // There may be thousands, and what is left behind is collected as an orphan.
        let store = self.clone();
        tokio::spawn(async move {
            store.until_noticed().await;
            store.discard(objects).await
        });
        Ok(())
    }

    /// Locks a task that is still as `setup` has it, and gives its latest version.
    async fn begin_from(&self, setup: &Setup) -> Result<(Transaction, Head), StoreError> {
        let mut transaction = self.begin_on(&setup.stored).await?;
        let select =
            "SELECT COALESCE(next_definition, definition), test FROM tasks WHERE name = $1";
        let (settings, test): (String, Option<String>) =
            sqlx::query_as(select).bind(setup.name()).fetch_one(&mut *transaction).await?;
        let select = "SELECT * FROM versions WHERE task = $1 ORDER BY version DESC LIMIT 1";
        let latest = sqlx::query(select).bind(setup.name()).fetch_one(&mut *transaction).await?;
        let latest = Head::from_row(&latest)?;
        let is_same = from_json::<Task>(&settings)? == setup.settings
            && test == setup.test.map(|digest| digest.to_string())
            && latest.run == setup.first.run;
        is_same.then_some((transaction, latest)).ok_or(StoreError::Superseded)
    }
}

/// Fails the batches of every kind, besides all that [`void_round`] does.
async fn void_all(
    transaction: &mut Transaction,
    task: &str,
    cause: &str,
) -> Result<Vec<String>, StoreError> {
    fail_unfinished(transaction, task, None, cause).await?;
    void_round(transaction, task, cause).await
}

/// Fails the open cohorts and the batches that train, and has the host reload. Gives the objects
/// that held their sums.
async fn void_round(
    transaction: &mut Transaction,
    task: &str,
    cause: &str,
) -> Result<Vec<String>, StoreError> {
    let update = sqlx::query("UPDATE tasks SET epoch = epoch + 1 WHERE name = $1");
    update.bind(task).execute(&mut **transaction).await?;
    note_change(transaction).await?;
    fail_unfinished(transaction, task, Some("train"), cause).await?;
    let select = "SELECT id FROM cohorts WHERE task = $1 AND state IN ('running', 'summed')";
    let ids = cohort_ids(transaction, select, task).await?;
    fail_cohorts(transaction, task, &ids, cause, None).await
}

async fn set_files(transaction: &mut Transaction, proposal: &Proposal) -> Result<(), StoreError> {
    let (task, test) = (&proposal.task.name, proposal.test.as_ref());
    let update = sqlx::query("UPDATE tasks SET test = $2 WHERE name = $1").bind(task);
    update.bind(test.map(|test| test.digest.to_string())).execute(&mut **transaction).await?;
    set_provenance(transaction, task, &proposal.provenance).await
}

async fn set_provenance(
    transaction: &mut Transaction,
    task: &str,
    provenance: &Provenance,
) -> Result<(), StoreError> {
    let (update, file) = match provenance {
        Provenance::Served(file) => {
            ("UPDATE tasks SET served_file = $2, sent_file = NULL WHERE name = $1", file)
        }
        Provenance::Sent(file) => ("UPDATE tasks SET sent_file = $2 WHERE name = $1", file),
        Provenance::Other => return Ok(()),
    };
    sqlx::query(update).bind(task).bind(to_json(file)).execute(&mut **transaction).await?;
    Ok(())
}
