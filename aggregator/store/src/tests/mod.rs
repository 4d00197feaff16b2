//! Each test here runs on SQLite with a folder, and on PostgreSQL with an S3 store.

use std::time::Duration;

use covey_rounds::record::CohortStats;
use covey_rounds::{CohortSpec, Ending, Member, RoundBase, Sum, Workload};
use covey_shared::encoding::{Aggregate, Scale};
use covey_shared::secagg::client::Advertised;
use covey_shared::task::Task;
use covey_shared::weights::{Shape, Tensor};
use covey_shared::{CohortId, Digest};
use object_store::ObjectStoreExt;
use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;
use reqwest::Url;
use serde_json::json;
use sqlx::{AnyConnection, AssertSqlSafe, Connection, Executor};
use tempfile::TempDir;

use super::{
    Blob, Commit, Head, Location, NewEnding, NodeId, Proposal, Store, StoreError, StoredTask,
};
use crate::columns::random_name;

/// Makes two tests of each `async fn(&Site)`.
macro_rules! on_both {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[tokio::test]
            async fn sqlite() {
                super::$name(&super::Site::sqlite()).await;
            }

            #[tokio::test]
            async fn postgres() {
                super::$name(&super::Site::postgres().await).await;
            }
        }
    )+};
}

mod batches;
mod blobs;
mod collection;
mod commits;
mod formats;
mod queries;
mod stamps;

/// A place for data that no other test has.
struct Site {
    location: Location,
    _folder: TempDir,
}

impl Site {
    fn sqlite() -> Self {
        // Each of these means something in the URL by which SQLite is opened.
        let folder = TempDir::with_prefix("covey 100%25 #?é").unwrap();
        Self { location: Location::folder(folder.path()), _folder: folder }
    }

    async fn postgres() -> Self {
        let advice = "run `node tools/services.mjs cargo test …`, which starts PostgreSQL and S3";
        let variable = |name| std::env::var(name).expect(advice);
        assert!(variable("AWS_ENDPOINT_URL").starts_with("http://127.0.0.1:"), "{advice}");
        let mut url: Url = variable("COVEY_TEST_DATABASE_URL").parse().unwrap();
        let name = format!("store_{}", random_name());
        sqlx::any::install_default_drivers();
        let mut server = AnyConnection::connect(url.as_str()).await.unwrap();
        server.execute(AssertSqlSafe(format!("CREATE DATABASE {name}"))).await.unwrap();
        url.set_path(&name);
        let mut site = Self::sqlite();
        site.location.database_url = Some(url.into());
        site.location.blob_url = Some(format!("{}/{name}", variable("COVEY_TEST_BLOB_URL")));
        site
    }

    async fn open(&self) -> Store {
        Store::open(&self.location).await.unwrap()
    }
}

/// A node, and a task as it last read it.
struct Host {
    store: Store,
    node: NodeId,
    task: StoredTask,
}

fn weights(version: u32) -> Blob {
    Blob::new(format!("weights {version}"))
}

fn member(name: &str) -> Member {
    let (receipt, advert) =
        (Digest::of(name.as_bytes()), Advertised::new(&mut UnwrapErr(SysRng)).1);
    Member { receipt, advert, subject: Some(receipt), dedup_tag: None }
}

/// Enough for a sum's totals and for a round's record.
fn figures<T: serde::de::DeserializeOwned>(round: u32) -> T {
    let figures = json!({
        "round": round, "version": round, "time": "", "weight": 2.0, "cohorts": 1,
        "failed_cohorts": 0, "admitted": 3, "staleness": 0, "clients": 2, "dropped": 1, "examples": 2, "loss": 0.5,
        "accuracy": 0.5, "saturated_clients": 0, "precision": "ok", "bits": 32, "upload_bytes": 8,
        "download_bytes": 8, "next": Scale::FIRST,
    });
    serde_json::from_value(figures).unwrap()
}

/// Ann and Bob uploaded, and Cy did not.
fn ending() -> NewEnding {
    NewEnding::from(Ending {
        stats: CohortStats::default(),
        uploaders: vec![member("ann"), member("bob")],
        dropouts: vec![member("cy")],
        sum: Ok(Sum::Train(Aggregate { sum: vec![1.5, -2.0], ..figures(0) })),
    })
}

async fn create(store: &Store, task: &Task) -> bool {
    let shape = Shape(vec![Tensor { range: 0..2, statistic: false }]);
    store.create(&Proposal::bare(task, shape, weights(0), Scale::FIRST)).await.unwrap()
}

async fn update(store: &Store, task: &Task) {
    let setup = store.setup(&task.name).await.unwrap().unwrap();
    let proposal = Proposal::bare(task, Shape(Vec::new()), weights(0), Scale::FIRST);
    store.update(&setup, &proposal).await.unwrap();
}

fn named(name: &str) -> Task {
    Task { name: name.into(), ..Task::default() }
}

async fn add_node(store: &Store) -> NodeId {
    store.add_node("http://127.0.0.1", Duration::from_secs(10)).await.unwrap()
}

async fn put(store: &Store, object: &str, text: &'static str) {
    store.blobs.put(&object.into(), text.into()).await.unwrap();
}

fn is_superseded<T>(result: Result<T, StoreError>) -> bool {
    matches!(result, Err(StoreError::Superseded))
}

impl Host {
    async fn of_new(store: &Store, node: &NodeId, task: &Task) -> Self {
        assert!(create(store, task).await);
        Self::claim(store, node, &task.name).await
    }

    async fn start(site: &Site, task: &Task) -> Self {
        let store = site.open().await;
        Self::of_new(&store, &add_node(&store).await, task).await
    }

    async fn claim(store: &Store, node: &NodeId, name: &str) -> Self {
        store.claim(&store.task(name).await.unwrap().unwrap(), node).await.unwrap();
        let task = store.task(name).await.unwrap().unwrap();
        Self { store: store.clone(), node: node.clone(), task }
    }

    async fn head(&self) -> Head {
        self.store.head(self.task.name()).await.unwrap()
    }

    async fn seal(&self) -> Result<CohortId, StoreError> {
        let Head { round, scale, .. } = self.head().await;
        let spec = CohortSpec {
            id: random_name().parse().unwrap(),
            window: None,
            workload: Workload::Train(RoundBase {
                model: self.head().await.model_info(),
                round,
                scale,
            }),
            members: ["ann", "bob", "cy"].map(member).into(),
        };
        self.store.add_cohort(&self.task, &spec, &self.node).await?;
        Ok(spec.id)
    }

    async fn end(&self, cohort: CohortId) -> Result<(), StoreError> {
        self.store.end_cohort(&self.task, cohort, &self.node, &mut ending()).await
    }

    async fn summed(&self) -> CohortId {
        let cohort = self.seal().await.unwrap();
        self.end(cohort).await.unwrap();
        cohort
    }

    /// The next version, with weights, a quantized copy and optimizer state of its own.
    async fn next(&self, cohorts: &[CohortId]) -> Commit {
        let old = self.head().await;
        let version = old.version + 1;
        let [quantized, state] =
            ["quantized", "state"].map(|kind| Blob::new(format!("{kind} {version}")));
        let head = Head {
            version,
            round: old.round + 1,
            weights: weights(version).digest,
            quantized: Some(quantized.digest),
            optimizer: Some(state.digest),
            ..old
        };
        let blobs = [weights(version), quantized, state].map(Into::into).into();
        Commit { head, blobs, tables: None, record: figures(version), cohorts: cohorts.into() }
    }

    async fn commit(&self, cohorts: &[CohortId]) -> Result<(), StoreError> {
        self.store.commit(&self.task, &mut self.next(cohorts).await).await
    }
}
