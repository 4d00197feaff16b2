//! Reaches SQLite or PostgreSQL, and knows the formats that the database has had.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use sqlx::migrate::{Migration, MigrationType, Migrator};
use sqlx::postgres::PgConnectOptions;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode};
use sqlx::{AssertSqlSafe, Executor, SqlSafeStr};

use super::pool::Pool;
use super::postgres::Address;
use super::{Store, StoreError};

/// In order. The number of each is its place in the list, from 1, and the last is the format.
const MIGRATIONS: [(&str, &str); 3] = [
    ("initial", include_str!("../migrations/0001_initial.sql")),
    ("safe defaults", include_str!("../migrations/0002_safe_defaults.sql")),
    (
        "batches",
        concat!(
            include_str!("../migrations/0003_batches.sql"),
            include_str!("../helper-migrations/0001_initial.sql")
        ),
    ),
];
pub const FORMAT: i64 = MIGRATIONS.len() as i64;

/// The number is "covey" in ASCII.
const LOCK_MIGRATIONS: &str = "SELECT 1 FROM pg_advisory_xact_lock(427071792505)";

pub const SQLITE_FILE: &str = "covey.sqlite";

/// The tables that one kind of server keeps.
pub struct Schema {
    /// Its name in a data folder.
    pub file: &'static str,
    /// Lists the migrations that were applied. Under the library's own name, another program's
    /// migrations would pass for a newer format.
    table: &'static str,
    migrations: &'static [(&'static str, &'static str)],
}

pub static AGGREGATOR: Schema =
    Schema { file: SQLITE_FILE, table: "covey_migrations", migrations: &MIGRATIONS };

/// Each of these is part of one of the aggregator's migrations too, for its embedded helper.
pub static HELPER: Schema = Schema {
    file: "helper.sqlite",
    table: "covey_helper_migrations",
    migrations: &[("initial", include_str!("../helper-migrations/0001_initial.sql"))],
};

/// A database's address. It is displayed without its password.
pub struct Database {
    options: Options,
    schema: &'static Schema,
    name: String,
}

enum Options {
    Sqlite(SqliteConnectOptions),
    Postgres { options: PgConnectOptions, has_pooler: bool },
}

impl fmt::Display for Database {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.name)
    }
}

impl Database {
    pub async fn postgres(url: &str, schema: &'static Schema) -> Result<Self> {
        let address = Address::parse(url)?;
        let has_pooler = address.has_pooler().await;
        let Address { options, name, .. } = address;
        let has_pooler = has_pooler.with_context(|| format!("cannot read {name}"))?;
        Ok(Self { options: Options::Postgres { options, has_pooler }, schema, name })
    }

    pub fn sqlite(folder: &Path, schema: &'static Schema) -> Result<Self> {
        let options = SqliteConnectOptions::new().journal_mode(SqliteJournalMode::Wal);
        Self::sqlite_with(folder, schema, options)
    }

    /// It changes not a byte. A connection that may write would fold a crash's log into the file,
    /// and even one that may not would create a log.
    pub fn untouched_sqlite(folder: &Path) -> Result<Self> {
        let has_log = folder.join(format!("{SQLITE_FILE}-wal")).exists();
        let options = SqliteConnectOptions::new().read_only(true).immutable(!has_log);
        Self::sqlite_with(folder, &AGGREGATOR, options)
    }

    fn sqlite_with(
        folder: &Path,
        schema: &'static Schema,
        options: SqliteConnectOptions,
    ) -> Result<Self> {
        let file = folder.canonicalize()?.join(schema.file);
        let name = format!("the database {}", file.display());
        Ok(Self { options: Options::Sqlite(options.filename(file)), schema, name })
    }

    /// The last migration that it has had, if this release knows it. It only reads.
    pub async fn format(&self) -> Result<i64> {
        let pool = self.pool(1);
        let (format, known) = (self.schema.read_format(&pool).await, self.schema.format());
        pool.close().await;
        let format = format.map_err(|error| anyhow!("cannot read {self}: {error}"))?;
        ensure!(
            format <= known,
            "{self} is from a newer release of Covey: it has format {format}, and this release \
             knows up to {known}. Nothing was changed. Run the newer release, or restore a backup"
        );
        Ok(format)
    }

    pub fn pool(&self, size: u32) -> Pool {
        match &self.options {
            Options::Sqlite(options) => Pool::sqlite(options.clone(), size),
            Options::Postgres { options, has_pooler } => {
                Pool::postgres(options.clone(), *has_pooler, size)
            }
        }
    }
}

impl Schema {
    pub fn format(&self) -> i64 {
        self.migrations.len() as i64
    }

    async fn last_migration(&self, pool: &Pool) -> sqlx::Result<i64> {
        let select = format!("SELECT COALESCE(MAX(version), 0) FROM {}", self.table);
        sqlx::query_scalar(AssertSqlSafe(select)).fetch_one(pool).await
    }

    async fn read_format(&self, pool: &Pool) -> sqlx::Result<i64> {
        let find = match pool.is_postgres() {
            true => format!("SELECT 1 WHERE to_regclass('{}') IS NOT NULL", self.table),
            false => format!("SELECT 1 FROM sqlite_master WHERE name = '{}'", self.table),
        };
        match pool.fetch_optional(AssertSqlSafe(find)).await? {
            Some(_) => self.last_migration(pool).await,
            None => Ok(0),
        }
    }

    /// It is one transaction, and processes that start together take turns.
    pub async fn migrate(&self, pool: &Pool) -> Result<()> {
        let migration = |(number, &(name, sql)): (i64, &(&'static str, &'static str))| {
            Migration::new(number, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
        };
        let migrations = (1..).zip(self.migrations).map(migration).collect();
        let mut migrator = Migrator::with_migrations(migrations);
        migrator.dangerous_set_table_name(self.table);
        // Its own lock belongs to a session, and PgBouncer may send the unlocking to another.
        migrator.set_locking(false);
        let mut transaction = pool.begin().await?;
        transaction.allow_slow_queries();
        if pool.is_postgres() {
            transaction.execute(LOCK_MIGRATIONS).await?;
        }
        transaction.migrate(&migrator).await?;
        Ok(transaction.commit().await?)
    }
}

impl Store {
    /// Whether a node of a newer release has migrated the database since it was opened.
    pub async fn is_outdated(&self) -> Result<bool, StoreError> {
        Ok(AGGREGATOR.last_migration(&self.pulse).await? > FORMAT)
    }
}
