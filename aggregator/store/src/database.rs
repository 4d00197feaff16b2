//! Reaches SQLite or PostgreSQL, and knows the formats that the database has had.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use sqlx::migrate::{Migration, MigrationType, Migrator};
use sqlx::postgres::PgConnectOptions;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode};
use sqlx::{Executor, SqlSafeStr};

use super::pool::Pool;
use super::postgres::Address;
use super::{Store, StoreError};

/// In order. The number of each is its place in the list, from 1, and the last is the format.
const MIGRATIONS: [(&str, &str); 2] = [
    ("initial", include_str!("../migrations/0001_initial.sql")),
    ("safe defaults", include_str!("../migrations/0002_safe_defaults.sql")),
];
pub const FORMAT: i64 = MIGRATIONS.len() as i64;
const LAST_MIGRATION: &str = "SELECT COALESCE(MAX(version), 0) FROM covey_migrations";

/// The number is "covey" in ASCII.
const LOCK_MIGRATIONS: &str = "SELECT 1 FROM pg_advisory_xact_lock(427071792505)";

pub const SQLITE_FILE: &str = "covey.sqlite";

/// A database's address. It is displayed without its password.
pub struct Database {
    options: Options,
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
    pub async fn postgres(url: &str) -> Result<Self> {
        let address = Address::parse(url)?;
        let has_pooler = address.has_pooler().await;
        let Address { options, name, .. } = address;
        let has_pooler = has_pooler.with_context(|| format!("cannot read {name}"))?;
        Ok(Self { options: Options::Postgres { options, has_pooler }, name })
    }

    pub fn sqlite(folder: &Path) -> Result<Self> {
        Self::sqlite_with(folder, SqliteConnectOptions::new().journal_mode(SqliteJournalMode::Wal))
    }

    /// It changes not a byte. A connection that may write would fold a crash's log into the file,
    /// and even one that may not would create a log.
    pub fn untouched_sqlite(folder: &Path) -> Result<Self> {
        let has_log = folder.join(format!("{SQLITE_FILE}-wal")).exists();
        Self::sqlite_with(folder, SqliteConnectOptions::new().read_only(true).immutable(!has_log))
    }

    fn sqlite_with(folder: &Path, options: SqliteConnectOptions) -> Result<Self> {
        let file = folder.canonicalize()?.join(SQLITE_FILE);
        let name = format!("the database {}", file.display());
        Ok(Self { options: Options::Sqlite(options.filename(file)), name })
    }

    /// The last migration that it has had, if this release knows it. It only reads.
    pub async fn format(&self) -> Result<i64> {
        let pool = self.pool(1);
        let format = read_format(&pool).await;
        pool.close().await;
        let format = format.map_err(|error| anyhow!("cannot read {self}: {error}"))?;
        ensure!(
            format <= FORMAT,
            "{self} is from a newer release of Covey: it has format {format}, and this release \
             knows up to {FORMAT}. Nothing was changed. Run the newer release, or restore a backup"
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

async fn read_format(pool: &Pool) -> sqlx::Result<i64> {
    let find = match pool.is_postgres() {
        true => "SELECT 1 WHERE to_regclass('covey_migrations') IS NOT NULL",
        false => "SELECT 1 FROM sqlite_master WHERE name = 'covey_migrations'",
    };
    match pool.fetch_optional(find).await? {
        Some(_) => sqlx::query_scalar(LAST_MIGRATION).fetch_one(pool).await,
        None => Ok(0),
    }
}

/// It is one transaction, and nodes that start together take turns.
pub async fn migrate(pool: &Pool) -> Result<()> {
    let migration = |(number, (name, sql)): (i64, (&'static str, &'static str))| {
        Migration::new(number, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    };
    let mut migrator = Migrator::with_migrations((1..).zip(MIGRATIONS).map(migration).collect());
    // Under the library's own name, another program's migrations would pass for a newer format.
    migrator.dangerous_set_table_name("covey_migrations");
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

impl Store {
    /// Whether a node of a newer release has migrated the database since it was opened.
    pub async fn is_outdated(&self) -> Result<bool, StoreError> {
        let last = sqlx::query_scalar::<_, i64>(LAST_MIGRATION);
        Ok(last.fetch_one(&self.pulse).await? > FORMAT)
    }
}
