//! Connections to SQLite or PostgreSQL that take the same queries.
//!
//! sqlx has a pool for that too, but it cannot be given the options that PgBouncer needs, and it
//! waits without limit on a connection that has gone silent.

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{self, BoxFuture, FutureExt};
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use sqlx::any::{AnyQueryResult, AnyRow, AnyStatement, AnyTypeInfo};
use sqlx::migrate::{MigrateError, Migrator};
use sqlx::pool::{PoolConnection, PoolOptions};
use sqlx::postgres::PgConnectOptions;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{
    Any, Either, Execute, Executor, PgConnection, Postgres, Result, Row, SqlSafeStr, SqlStr, Sqlite,
};
use sqlx_core::any::AnyConnectionBackend;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::timeout;

pub const CONNECT_LIMIT: Duration = Duration::from_secs(5);
/// Closing waits for every query, and one may be lost.
pub const CLOSE_LIMIT: Duration = Duration::from_secs(5);
/// A failover or a firewall can lose a query without closing its connection.
const REPLY_LIMIT: Duration = Duration::from_secs(15);
/// For a connection to show that it still works, as it leaves the pool and as it comes back.
const TEST_LIMIT: Duration = Duration::from_secs(1);
/// A node that freezes in a transaction must not keep its locks. A setting of the whole session
/// would reach PgBouncer's other clients, and might miss this one's next transaction.
const BEGIN: &str = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '5s'";

#[derive(Clone, Debug)]
pub struct Pool {
    connections: Either<sqlx::Pool<Sqlite>, sqlx::Pool<Postgres>>,
    /// Whether a pooler may give each transaction to another session of PostgreSQL's. A query is
    /// prepared and run in two steps, so each then needs a transaction around it.
    has_pooler: bool,
    committed: Arc<Notify>,
}

impl Pool {
    pub fn sqlite(options: SqliteConnectOptions, size: u32) -> Self {
        let pool = PoolOptions::new().max_connections(size).acquire_timeout(CONNECT_LIMIT);
        let connections = Either::Left(pool.connect_lazy_with(options));
        Self { connections, has_pooler: false, committed: Arc::default() }
    }

    pub fn postgres(options: PgConnectOptions, has_pooler: bool, size: u32) -> Self {
        let pool = PoolOptions::<Postgres>::new()
            .max_connections(size)
            .acquire_timeout(CONNECT_LIMIT)
            .test_before_acquire(false)
            .before_acquire(|idle, _| within(Some(TEST_LIMIT), may_reuse(idle)).boxed());
        let options = if has_pooler { options.statement_cache_capacity(0) } else { options };
        let connections = Either::Right(pool.connect_lazy_with(options));
        Self { connections, has_pooler, committed: Arc::default() }
    }

    pub fn is_postgres(&self) -> bool {
        self.connections.is_right()
    }

    async fn connection(&self) -> Result<Connection> {
        let (held, limit) = match &self.connections {
            Either::Left(pool) => (Either::Left(pool.acquire().await?), None),
            Either::Right(pool) => (Either::Right(pool.acquire().await?), Some(REPLY_LIMIT)),
        };
        Ok(Connection { held: Some(held), limit, in_transaction: false })
    }

    /// A connection to read with. Writes go to the pool itself, or into a transaction.
    pub async fn acquire(&self) -> Result<Connection> {
        let mut connection = self.connection().await?;
        if self.has_pooler {
            connection.begin().await?;
        }
        Ok(connection)
    }

    pub async fn begin(&self) -> Result<Transaction> {
        let mut connection = self.connection().await?;
        connection.begin().await?;
        Ok(Transaction { connection, committed: self.committed.clone() })
    }

    /// Resolves once a [`Transaction`] has committed since the last time that it did.
    pub async fn committed(&self) {
        self.committed.notified().await;
    }

    pub async fn close(&self) {
        match &self.connections {
            Either::Left(pool) => pool.close().await,
            Either::Right(pool) => pool.close().await,
        }
    }
}

/// After a failover the old server may live on, read-only, while new connections reach the new
/// one. A new connection is not tested, so reads go on for as long as there is no other server.
async fn may_reuse(idle: &mut PgConnection) -> Result<bool> {
    let is_writable =
        idle.fetch_one("SHOW transaction_read_only").await?.get::<&str, _>(0) == "off";
    if !is_writable {
        // PgBouncer closes its own connection to the server if a client leaves in a transaction.
        idle.execute("BEGIN").await?;
    }
    Ok(is_writable)
}

async fn within<T>(limit: Option<Duration>, reply: impl Future<Output = Result<T>>) -> Result<T> {
    let Some(limit) = limit else { return reply.await };
    let silent = |_| io::Error::new(io::ErrorKind::TimedOut, format!("no answer in {limit:?}"));
    timeout(limit, reply).await.map_err(silent)?
}

type Held = Either<PoolConnection<Sqlite>, PoolConnection<Postgres>>;

#[derive(Debug)]
pub struct Connection {
    /// `None` only while it is dropped.
    held: Option<Held>,
    limit: Option<Duration>,
    in_transaction: bool,
}

impl Connection {
    /// Lifts the time limit, for queries whose work grows with the data.
    pub fn allow_slow_queries(&mut self) {
        self.limit = None;
    }

    fn held(&mut self) -> &mut Held {
        self.held.as_mut().expect("only dropping takes the connection")
    }

    fn backend(&mut self) -> &mut dyn AnyConnectionBackend {
        match self.held() {
            Either::Left(sqlite) => &mut **sqlite,
            Either::Right(postgres) => &mut **postgres,
        }
    }

    async fn begin(&mut self) -> Result<()> {
        let statement = self.held().is_right().then(|| BEGIN.into_sql_str());
        // First, since a caller may give up while the statement is on its way.
        self.in_transaction = true;
        within(self.limit, self.backend().begin(statement)).await
    }

    async fn commit(&mut self) -> Result<()> {
        if self.in_transaction {
            within(self.limit, self.backend().commit()).await?;
            self.in_transaction = false;
        }
        Ok(())
    }

    pub async fn migrate(&mut self, migrator: &Migrator) -> Result<(), MigrateError> {
        match self.held() {
            Either::Left(sqlite) => migrator.run_direct(None, &mut **sqlite, false).await,
            Either::Right(postgres) => migrator.run_direct(None, &mut **postgres, false).await,
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if self.in_transaction {
            self.backend().start_rollback();
        }
        // sqlx pings a connection that comes back, and a silent one would keep its place in the
        // pool until TCP gives up. Dropping that wait closes the socket.
        if let Some(Either::Right(mut postgres)) = self.held.take()
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(timeout(TEST_LIMIT, postgres.return_to_pool()));
        }
    }
}

/// It is rolled back if it is dropped.
pub struct Transaction {
    connection: Connection,
    committed: Arc<Notify>,
}

impl Transaction {
    pub async fn commit(mut self) -> Result<()> {
        let result = self.connection.commit().await;
        // An error may mean that only the reply was lost.
        self.committed.notify_one();
        result
    }

    /// Does not wake [`Pool::committed`], so no stamp follows. It is for a change that names no
    /// object and gives up none: a copy of the database without it deletes just what this one would.
    pub async fn commit_unstamped(mut self) -> Result<()> {
        self.connection.commit().await
    }

    pub async fn rollback(mut self) -> Result<()> {
        within(self.limit, self.backend().rollback()).await?;
        self.in_transaction = false;
        Ok(())
    }
}

impl Deref for Transaction {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

impl DerefMut for Transaction {
    fn deref_mut(&mut self) -> &mut Connection {
        &mut self.connection
    }
}

type Replies<'e> = BoxStream<'e, Result<Either<AnyQueryResult, AnyRow>>>;

impl<'c> Executor<'c> for &'c mut Connection {
    type Database = Any;

    fn fetch_many<'e, 'q: 'e, E: 'q + Execute<'q, Any>>(self, mut query: E) -> Replies<'e>
    where
        'c: 'e,
    {
        let (limit, persistent) = (self.limit, query.persistent());
        let replies = match query.take_arguments() {
            Ok(arguments) => self.backend().fetch_many(query.sql(), persistent, arguments),
            Err(error) => stream::once(future::err(sqlx::Error::Encode(error))).boxed(),
        };
        let next = move |mut replies: Replies<'e>| async move {
            Ok(within(limit, replies.try_next()).await?.map(|reply| (reply, replies)))
        };
        stream::try_unfold(replies, next).boxed()
    }

    fn fetch_optional<'e, 'q: 'e, E: 'q + Execute<'q, Any>>(
        self,
        mut query: E,
    ) -> BoxFuture<'e, Result<Option<AnyRow>>>
    where
        'c: 'e,
    {
        Box::pin(async move {
            let (limit, persistent) = (self.limit, query.persistent());
            let arguments = query.take_arguments().map_err(sqlx::Error::Encode)?;
            within(limit, self.backend().fetch_optional(query.sql(), persistent, arguments)).await
        })
    }

    fn prepare_with<'e>(
        self,
        sql: SqlStr,
        parameters: &'e [AnyTypeInfo],
    ) -> BoxFuture<'e, Result<AnyStatement>>
    where
        'c: 'e,
    {
        self.backend().prepare_with(sql, parameters)
    }
}

impl<'c> Executor<'c> for &'c Pool {
    type Database = Any;

    fn fetch_many<'e, 'q: 'e, E: 'q + Execute<'q, Any>>(self, query: E) -> Replies<'e>
    where
        'c: 'e,
    {
        Box::pin(sqlx_core::try_stream! {
            let mut connection = self.acquire().await?;
            let mut replies = connection.fetch_many(query);
            while let Some(reply) = replies.try_next().await? {
                r#yield!(reply);
            }
            drop(replies);
            connection.commit().await
        })
    }

    fn fetch_optional<'e, 'q: 'e, E: 'q + Execute<'q, Any>>(
        self,
        query: E,
    ) -> BoxFuture<'e, Result<Option<AnyRow>>>
    where
        'c: 'e,
    {
        Box::pin(async move {
            let mut connection = self.acquire().await?;
            let row = connection.fetch_optional(query).await?;
            connection.commit().await?;
            Ok(row)
        })
    }

    fn prepare_with<'e>(
        self,
        sql: SqlStr,
        parameters: &'e [AnyTypeInfo],
    ) -> BoxFuture<'e, Result<AnyStatement>>
    where
        'c: 'e,
    {
        Box::pin(async move { self.acquire().await?.prepare_with(sql, parameters).await })
    }
}
