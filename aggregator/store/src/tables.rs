//! Copies rows from one database to another. It asks SQLite what the tables are, so a migration
//! needs no change here.

use anyhow::{Result, ensure};
use covey_shared::Digest;
use futures_util::TryStreamExt;
use sqlx::any::AnyRow;
use sqlx::{AssertSqlSafe, Row};

use super::columns::to_json;
use super::pool::Connection;

const ROWS_AT_ONCE: usize = 50;

/// Each comes after those that it refers to. Nodes are processes and stamps belong to one blob
/// store, so no copy takes those along.
const TABLES: &str = r#"
    WITH RECURSIVE depths (name, depth) AS (
        SELECT name, 0 FROM sqlite_master WHERE type = 'table'
        UNION SELECT child.name, depth + 1
        FROM sqlite_master child, pragma_foreign_key_list(child.name) key, depths
        WHERE key."table" = depths.name AND child.name != depths.name
    )
    SELECT name FROM depths WHERE name NOT IN ('covey_migrations', 'settings', 'nodes', 'stamps')
    GROUP BY name ORDER BY MAX(depth), name"#;

pub struct Table {
    pub name: String,
    /// Names and types.
    columns: Vec<(String, String)>,
}

/// Of a table's rows, in any order.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Checksum {
    pub rows: u64,
    sum: u128,
}

impl Checksum {
    fn add(&mut self, values: &[Option<String>]) {
        let Digest(hash) = Digest::of(to_json(&values).as_bytes());
        self.sum = self.sum.wrapping_add(u128::from_le_bytes(hash.as_chunks().0[0]));
        self.rows += 1;
    }
}

pub async fn list(sqlite: &mut Connection) -> Result<Vec<Table>> {
    let names: Vec<String> = sqlx::query_scalar(TABLES).fetch_all(&mut *sqlite).await?;
    let mut tables = Vec::new();
    for name in names {
        let select = sqlx::query_as("SELECT name, type FROM pragma_table_info($1)").bind(&name);
        tables.push(Table { columns: select.fetch_all(&mut *sqlite).await?, name });
    }
    Ok(tables)
}

fn values(row: &AnyRow) -> sqlx::Result<Vec<Option<String>>> {
    (0..row.len()).map(|column| row.try_get(column)).collect()
}

impl Table {
    fn each_column(&self, mut text: impl FnMut(&str, &str) -> String) -> String {
        self.columns.iter().map(|(name, kind)| text(name, kind)).collect::<Vec<_>>().join(", ")
    }

    /// Values travel as text, which both databases write alike.
    fn select(&self) -> AssertSqlSafe<String> {
        let columns = self.each_column(|name, _| format!(r#"CAST("{name}" AS TEXT)"#));
        AssertSqlSafe(format!(r#"SELECT {columns} FROM "{}""#, self.name))
    }

    pub async fn checksum(&self, connection: &mut Connection) -> Result<Checksum> {
        let (mut checksum, mut rows) =
            (Checksum::default(), sqlx::query(self.select()).fetch(connection));
        while let Some(row) = rows.try_next().await? {
            checksum.add(&values(&row)?);
        }
        Ok(checksum)
    }

    /// Into an empty table, which it then reads back.
    pub async fn copy(&self, from: &mut Connection, to: &mut Connection) -> Result<Checksum> {
        let mut checksum = Checksum::default();
        let mut batches = sqlx::query(self.select()).fetch(from).try_chunks(ROWS_AT_ONCE);
        while let Some(batch) = batches.try_next().await.map_err(|error| error.1)? {
            let mut insert = sqlx::query(self.insert(batch.len()));
            for row in &batch {
                let values = values(row)?;
                checksum.add(&values);
                insert = values.into_iter().fold(insert, |insert, value| insert.bind(value));
            }
            insert.execute(&mut *to).await?;
        }
        ensure!(self.checksum(to).await? == checksum, "the rows read back are not those written");
        Ok(checksum)
    }

    fn insert(&self, rows: usize) -> AssertSqlSafe<String> {
        let mut parameter = 0;
        let mut cast = |_: &str, kind: &str| {
            parameter += 1;
            format!("CAST(${parameter} AS {kind})")
        };
        let rows: Vec<_> =
            (0..rows).map(|_| format!("({})", self.each_column(&mut cast))).collect();
        let columns = self.each_column(|name, _| format!(r#""{name}""#));
        AssertSqlSafe(format!(
            r#"INSERT INTO "{}" ({columns}) VALUES {}"#,
            self.name,
            rows.join(", ")
        ))
    }
}
