//! Reaches SQLite or PostgreSQL, and knows the formats that the database has had.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::Url;
use sqlx::any::AnyPoolOptions;
use sqlx::migrate::{Migration, MigrationType, Migrator};
use sqlx::{AnyConnection, AnyPool, Connection, Executor, SqlSafeStr};

use super::{Store, StoreError};

/// In order. The number of each is its place in the list, from 1, and the last is the format.
const MIGRATIONS: [(&str, &str); 2] = [
    ("initial", include_str!("../../migrations/0001_initial.sql")),
    ("safe defaults", include_str!("../../migrations/0002_safe_defaults.sql")),
];
pub const FORMAT: i64 = MIGRATIONS.len() as i64;
const LAST_MIGRATION: &str = "SELECT COALESCE(MAX(version), 0) FROM covey_migrations";

pub const SQLITE_FILE: &str = "covey.sqlite";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A database's address. It is displayed without its password.
pub struct Database {
    url: Url,
    name: String,
}

impl fmt::Display for Database {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.name)
    }
}

impl Database {
    pub fn postgres(text: &str) -> Result<Self> {
        const ADVICE: &str = "--database-url must be postgres://USER:PASSWORD@HOST:PORT/DATABASE, \
                              with any of @ / ? # % in the password percent-encoded";
        let url = Url::parse(text).context(ADVICE)?;
        // A password with one of those characters spills over into the parts that messages show.
        let spills = [Some(url.path()), url.query(), url.fragment()].into_iter().flatten();
        let is_whole = !spills.collect::<String>().contains('@');
        ensure!(is_whole && ["postgres", "postgresql"].contains(&url.scheme()), ADVICE);
        let (host, port) = (url.host_str().unwrap_or_default(), url.port().unwrap_or(5432));
        Ok(Self { name: format!("the database at {host}:{port}{}", url.path()), url })
    }

    /// `options` are the query of a SQLite URI.
    pub fn sqlite(folder: &Path, options: &str) -> Result<Self> {
        let file = folder.canonicalize()?.join(SQLITE_FILE);
        let path = Url::from_file_path(&file).expect("a canonical path is absolute");
        let url = Url::parse(&format!("sqlite://{}?{options}", path.path()))?;
        Ok(Self { url, name: format!("the database {}", file.display()) })
    }

    fn is_sqlite(&self) -> bool {
        self.url.scheme() == "sqlite"
    }

    /// The last migration that it has had, if this release knows it. It only reads.
    pub async fn format(&self) -> Result<i64> {
        let format =
            self.read_format().await.map_err(|error| anyhow!("cannot read {self}: {error}"))?;
        ensure!(
            format <= FORMAT,
            "{self} is from a newer release of Covey: it has format {format}, and this release \
             knows up to {FORMAT}. Nothing was changed. Run the newer release, or restore a backup"
        );
        Ok(format)
    }

    async fn read_format(&self) -> Result<i64> {
        sqlx::any::install_default_drivers();
        // A pool would only say that it timed out, and not why.
        let connect = AnyConnection::connect(self.url.as_str());
        let mut connection = tokio::time::timeout(CONNECT_TIMEOUT, connect)
            .await
            .context("it does not answer")??;
        let find = match self.is_sqlite() {
            true => "SELECT 1 FROM sqlite_master WHERE name = 'covey_migrations'",
            false => "SELECT 1 WHERE to_regclass('covey_migrations') IS NOT NULL",
        };
        let last = sqlx::query_scalar(LAST_MIGRATION);
        let format = match connection.fetch_optional(find).await? {
            Some(_) => last.fetch_one(&mut connection).await?,
            None => 0,
        };
        connection.close().await?;
        Ok(format)
    }

    pub fn pool(&self, connections: u32) -> Result<AnyPool> {
        let setup = match self.is_sqlite() {
            true => "PRAGMA journal_mode = WAL",
            // A node that freezes in a transaction must not keep its locks.
            false => "SET idle_in_transaction_session_timeout = '5s'",
        };
        sqlx::any::install_default_drivers();
        let options = AnyPoolOptions::new()
            .max_connections(connections)
            .acquire_timeout(CONNECT_TIMEOUT)
            .after_connect(move |connection, _| {
                Box::pin(async move { connection.execute(setup).await.map(drop) })
            });
        Ok(options.connect_lazy(self.url.as_str())?)
    }
}

/// Each migration is one transaction, and nodes that start together take turns.
pub async fn migrate(pool: &AnyPool) -> Result<()> {
    let migration = |(number, (name, sql)): (i64, (&'static str, &'static str))| {
        Migration::new(number, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    };
    let mut migrator = Migrator::with_migrations((1..).zip(MIGRATIONS).map(migration).collect());
    // Under the library's own name, another program's migrations would pass for a newer format.
    migrator.dangerous_set_table_name("covey_migrations");
    Ok(migrator.run(pool).await?)
}

impl Store {
    /// Whether a node of a newer release has migrated the database since it was opened.
    pub async fn is_outdated(&self) -> Result<bool, StoreError> {
        let last = sqlx::query_scalar::<_, i64>(LAST_MIGRATION);
        Ok(last.fetch_one(&self.pulse).await? > FORMAT)
    }
}
