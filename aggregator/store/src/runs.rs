//! A task's runs, and which of their versions a page gets. A run keeps its `data.schema`, so a
//! page is only ever given a version of a run that had the page's schema.

use covey_rounds::statistics::need_model;
use covey_shared::data::Data;
use covey_shared::training::Training;
use covey_shared::{Code, Refusal};
use sqlx::AssertSqlSafe;

use super::columns::{from_json, to_json};
use super::error::damaged;
use super::history::{RETAINED, is_retained};
use super::pool::{Connection, Transaction};
use super::{Head, Served, Store, StoreError, StoredTask};

/// Stands for the schema of a run of format 1 that no page is to be held to.
const UNKNOWN_SCHEMA: &str = "";

struct Run {
    number: u32,
    first: u32,
    last: u32,
    /// Whether the last version has its weights. Format 1 did not keep them for this.
    is_retained: bool,
    schema: Option<String>,
    published: Option<u32>,
}

impl Run {
    fn has_trained(&self) -> bool {
        self.last > self.first
    }
}

/// The version that a page gets, and what is known of its run.
pub struct Chosen {
    pub head: Head,
    pub schema: Option<String>,
    pub is_of_current_run: bool,
}

/// Newest first, and never empty.
pub struct Runs(Vec<Run>);

/// Of runs that come newest first: the published version, else the latest one that is more than a
/// run's first, so that a restart hands nobody untrained weights.
fn choose<'a>(runs: impl Iterator<Item = &'a Run> + Clone) -> Option<u32> {
    runs.clone().find_map(|run| run.published).or_else(|| latest_trained(runs))
}

fn latest_trained<'a>(runs: impl Iterator<Item = &'a Run> + Clone) -> Option<u32> {
    let mut whole = runs.filter(|run| run.is_retained);
    whole.clone().find(|run| run.has_trained()).or_else(|| whole.next()).map(|run| run.last)
}

impl Runs {
    pub(super) async fn read(connection: &mut Connection, task: &str) -> Result<Self, StoreError> {
        let select = format!(
            "SELECT r.run, r.first_version, v.version, r.data_schema, r.published, \
             CAST(CASE WHEN {RETAINED} THEN 1 ELSE 0 END AS BIGINT) \
             FROM runs r CROSS JOIN versions v WHERE r.task = $1 AND v.task = $1 AND v.version = \
             COALESCE((SELECT first_version - 1 FROM runs WHERE task = $1 AND run = r.run + 1), \
             (SELECT MAX(version) FROM versions WHERE task = $1)) ORDER BY r.run DESC"
        );
        type Row = (i64, i64, i64, Option<String>, Option<i64>, i64);
        let run = |(number, first, last, schema, published, is_retained): Row| {
            Ok(Run {
                number: number as u32,
                first: first as u32,
                last: last as u32,
                is_retained: is_retained == 1,
                schema: schema.as_deref().map_or(Ok(Some(UNKNOWN_SCHEMA.into())), from_json)?,
                published: published.map(|version| version as u32),
            })
        };
        let rows = sqlx::query_as(AssertSqlSafe(select)).bind(task).fetch_all(connection).await?;
        let runs: Vec<Run> = rows.into_iter().map(run).collect::<Result<_, StoreError>>()?;
        // Only deleting a task takes its runs.
        (!runs.is_empty()).then_some(Self(runs)).ok_or(StoreError::Superseded)
    }

    fn with<'a>(&'a self, schema: Option<&'a str>) -> impl Iterator<Item = &'a Run> + Clone {
        self.0.iter().filter(move |run| run.schema.as_deref() == schema)
    }

    /// The runs whose versions suit a page that names this schema, or none.
    fn suiting<'a>(&'a self, named: Option<&'a str>) -> Vec<&'a Run> {
        let has_model =
            |run: &&Run| named.is_some() || run.has_trained() || run.published.is_some();
        match Vec::from_iter(self.with(named)) {
            own if own.iter().any(has_model) => own,
            // The task has learned nothing without a schema, so this page may be of any.
            _ if named.is_none() => self.0.iter().collect(),
            // As in training, a task without a schema takes whichever a page names.
            _ if self.0[0].schema.is_none() => self.with(None).collect(),
            none => none,
        }
    }

    fn of_version(&self, version: u32) -> Option<&Run> {
        self.0.iter().find(|run| (run.first..=run.last).contains(&version))
    }

    /// Each schema once, newest first.
    fn schemas(&self) -> Vec<Option<&str>> {
        let mut seen = std::collections::HashSet::new();
        self.0.iter().map(|run| run.schema.as_deref()).filter(|&own| seen.insert(own)).collect()
    }

    /// The published version of the newest run that has one.
    pub fn published(&self) -> Option<u32> {
        self.0.iter().find_map(|run| run.published)
    }

    pub fn published_for(&self, schema: Option<&str>) -> Option<u32> {
        self.with(schema).find_map(|run| run.published)
    }

    /// What the pages of each schema get.
    pub fn served(&self) -> Vec<Served> {
        let served = |schema: Option<&str>| {
            let suiting = self.suiting(schema);
            let version = choose(suiting.iter().copied())?;
            Some(Served {
                schema: schema.map(Into::into),
                version,
                published: suiting.iter().any(|run| run.published == Some(version)),
            })
        };
        self.schemas().into_iter().filter_map(served).collect()
    }

    /// The versions that some page gets, or would get after `unpublish`, and the run's first.
    pub(super) fn in_use(&self) -> Vec<u32> {
        let latest = self.schemas().into_iter().filter_map(|own| latest_trained(self.with(own)));
        let published = self.0.iter().filter_map(|run| run.published);
        latest.chain(published).chain([self.0[0].first]).collect()
    }

    /// The number of the current run, and the latest version.
    pub(super) fn latest(&self) -> (u32, u32) {
        (self.0[0].number, self.0[0].last)
    }
}

/// Enters the run that begins with `first`.
pub(super) async fn insert_run(
    transaction: &mut Transaction,
    task: &str,
    first: &Head,
    data: &Data,
) -> Result<(), StoreError> {
    let insert = "INSERT INTO runs (task, run, first_version, data_schema) VALUES ($1, $2, $3, $4) \
                  ON CONFLICT (task, run) DO UPDATE SET data_schema = $4";
    let insert = sqlx::query(insert).bind(task).bind(i64::from(first.run));
    let insert = insert.bind(i64::from(first.version)).bind(to_json(&data.schema));
    insert.execute(&mut **transaction).await?;
    Ok(())
}

/// Keeps the `[train]` of a run that ends, for the pages that still get its versions.
pub(super) async fn end_run(
    transaction: &mut Transaction,
    task: &StoredTask,
    run: u32,
) -> Result<(), StoreError> {
    let update = sqlx::query("UPDATE runs SET training = $3 WHERE task = $1 AND run = $2");
    let update = update.bind(task.name()).bind(i64::from(run)).bind(to_json(&task.task.train));
    update.execute(&mut **transaction).await?;
    Ok(())
}

/// Gives a name to the schema that a task has had without one, from run `since` on.
pub(super) async fn name_schema(
    transaction: &mut Transaction,
    task: &str,
    since: u32,
    schema: &str,
) -> Result<(), StoreError> {
    let update = "UPDATE runs SET data_schema = $2 \
                  WHERE task = $1 AND run >= $3 AND data_schema = 'null'";
    let update = sqlx::query(update).bind(task).bind(to_json(&schema));
    update.bind(i64::from(since)).execute(&mut **transaction).await?;
    Ok(())
}

/// Leaves the runs that have the same schema as `run` with that published version, or with none.
async fn set_published(
    transaction: &mut Transaction,
    task: &str,
    run: u32,
    version: Option<u32>,
) -> Result<(), StoreError> {
    let update = "UPDATE runs SET published = CASE WHEN run = $2 THEN CAST($3 AS BIGINT) END \
                  WHERE task = $1 AND COALESCE(data_schema, '') = \
                  (SELECT COALESCE(data_schema, '') FROM runs WHERE task = $1 AND run = $2)";
    let update = sqlx::query(update).bind(task).bind(i64::from(run));
    update.bind(version.map(i64::from)).execute(&mut **transaction).await?;
    Ok(())
}

impl Store {
    pub async fn runs(&self, task: &str) -> Result<Runs, StoreError> {
        Runs::read(&mut self.database.acquire().await?, task).await
    }

    /// The `[train]` that a run ended with, or the task's if it goes on. One that ended in format 1
    /// has none, since the task's may be for another model.
    pub async fn training(
        &self,
        task: &StoredTask,
        run: u32,
    ) -> Result<Option<Training>, StoreError> {
        let select = "SELECT training FROM runs WHERE task = $1 AND run >= $2 ORDER BY run LIMIT 2";
        let select = sqlx::query_scalar(select).bind(task.name()).bind(i64::from(run));
        let kept: Vec<Option<String>> = select.fetch_all(&self.database).await?;
        match &kept[..] {
            [Some(json), ..] => from_json(json).map(Some),
            [None, _later] => Ok(None),
            _ => Ok(Some(task.task.train.clone())),
        }
    }

    /// The version that a page of this schema gets: the one named, else the published one, else the
    /// latest that has been trained.
    pub async fn served(
        &self,
        task: &StoredTask,
        named: Option<u32>,
        schema: Option<&str>,
    ) -> Result<Chosen, Refusal> {
        need_model(&task.task)?;
        let (name, runs) = (task.name(), self.runs(task.name()).await?);
        let mismatch = |what: String| {
            let schema = schema.unwrap_or_default();
            Code::SchemaMismatch
                .because(format!("task {name:?} has no {what} for schema {schema:?}"))
        };
        let suiting = runs.suiting(schema);
        let version = named.or_else(|| choose(suiting.iter().copied()));
        let version = version.ok_or_else(|| mismatch("model".into()))?;
        let unknown =
            || Code::UnknownVersion.because(format!("task {name:?} has no version {version}"));
        let run = runs.of_version(version).ok_or_else(unknown)?;
        if schema.is_some() && suiting.iter().all(|each| each.number != run.number) {
            return Err(mismatch(format!("version {version}")));
        }
        let head = self.version(name, version).await?.ok_or_else(unknown)?;
        let (head, is_of_current_run) =
            (self.retained(name, head).await?, head.run == runs.latest().0);
        Ok(Chosen { head, schema: run.schema.clone(), is_of_current_run })
    }

    /// It takes the place of any for the same schema. Fails if the version is not retained. From
    /// then on, retention spares it.
    pub async fn publish(&self, task: &StoredTask, head: &Head) -> Result<(), StoreError> {
        let mut transaction = self.begin_on(task).await?;
        if !is_retained(&mut transaction, task.name(), head.version).await? {
            return Err(StoreError::Superseded);
        }
        set_published(&mut transaction, task.name(), head.run, Some(head.version)).await?;
        Ok(transaction.commit().await?)
    }

    /// Withdraws the version for that schema, or else [`Runs::published`]. Returns whether the
    /// task has had the schema.
    pub async fn unpublish(
        &self,
        task: &StoredTask,
        schema: Option<&str>,
    ) -> Result<bool, StoreError> {
        let mut transaction = self.begin_on(task).await?;
        let runs = Runs::read(&mut transaction, task.name()).await?;
        let run = match schema {
            Some(_) => runs.with(schema).next(),
            None => runs.0.iter().find(|run| run.published.is_some()).or(runs.0.first()),
        };
        let Some(run) = run else { return Ok(false) };
        set_published(&mut transaction, task.name(), run.number, None).await?;
        transaction.commit().await?;
        Ok(true)
    }

    /// Finishes the migration from format 1, which had a run's schema only in a blob.
    pub async fn find_schemas(&self) -> Result<(), StoreError> {
        let select = "SELECT task, run FROM runs WHERE data_schema IS NULL";
        let unknown: Vec<(String, i64)> = sqlx::query_as(select).fetch_all(&self.database).await?;
        for (task, run) in unknown {
            match self.find_schema(&task, run as u32).await {
                Ok(schema) => {
                    let update = "UPDATE runs SET data_schema = $3 \
                                  WHERE task = $1 AND run = $2 AND data_schema IS NULL";
                    let update = sqlx::query(update).bind(&task).bind(run).bind(to_json(&schema));
                    update.execute(&self.database).await?;
                }
                Err(error) => tracing::warn!(task, run, "cannot read the run's schema: {error}"),
            }
        }
        Ok(())
    }

    async fn find_schema(&self, task: &str, run: u32) -> Result<Option<String>, StoreError> {
        let setup = self.setup(task).await?.ok_or(StoreError::Superseded)?;
        let present = setup.settings.data.schema;
        let Some(next) = self.made_by(task, run + 1, 0).await? else { return Ok(present) };
        let last = self.version(task, next.version - 1).await?.ok_or(StoreError::Superseded)?;
        let data = Data::from_json(&self.blob(task, last.data).await?.bytes).map_err(damaged)?;
        // Pages that name no schema have moved on from such a run, and must not be sent back.
        Ok(data.schema.or(present.map(|_| UNKNOWN_SCHEMA.into())))
    }
}
