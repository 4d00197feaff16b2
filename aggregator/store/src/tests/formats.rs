//! Databases of other releases.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::*;
use crate::database::{FORMAT, SQLITE_FILE};

/// Leaves the database as the next release might, with no setting that this one would look for.
async fn make_newer(site: &Site) -> Store {
    let Host { store, .. } = Host::start(site, &named("t")).await;
    let migration = "INSERT INTO covey_migrations (version, description, success, checksum, \
                     execution_time) SELECT version + 1, 'next', success, checksum, 0 \
                     FROM covey_migrations ORDER BY version DESC LIMIT 1";
    store.database.execute(migration).await.unwrap();
    store.database.execute("DELETE FROM settings").await.unwrap();
    store
}

async fn assert_refused(location: &Location) {
    for opened in [Store::open(location).await, Store::inspect(location).await] {
        let message = opened.err().expect("it is refused").to_string();
        let numbers =
            format!("it has format {}, and this release knows up to {FORMAT}", FORMAT + 1);
        assert!(message.contains("newer release") && message.contains(&numbers), "{message}");
    }
}

fn files(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let read = |path: PathBuf| match path.is_dir() {
        true => files(&path),
        false => [(path.clone(), fs::read(path).unwrap())].into(),
    };
    paths.flat_map(read).collect()
}

#[tokio::test]
async fn a_newer_data_folder_is_refused_and_not_a_byte_changes() {
    let site = Site::sqlite();
    make_newer(&site).await.close().await;
    let before = files(&site.location.folder);
    assert_refused(&site.location).await;
    assert!(files(&site.location.folder) == before);
}

#[tokio::test]
async fn so_is_one_whose_migration_a_crash_left_in_the_log() {
    let (site, crashed) = (Site::sqlite(), Site::sqlite());
    let _running = make_newer(&site).await;
    let names = [SQLITE_FILE.into(), format!("{SQLITE_FILE}-wal")];
    let read = |site: &Site| {
        names.each_ref().map(|name| fs::read(site.location.folder.join(name)).unwrap())
    };
    let before = read(&site);
    for (name, bytes) in names.iter().zip(&before) {
        fs::write(crashed.location.folder.join(name), bytes).unwrap();
    }
    assert_refused(&crashed.location).await;
    assert!(read(&crashed) == before);
}

#[tokio::test]
async fn a_newer_postgres_database_is_refused_before_any_write() {
    let site = Site::postgres().await;
    let store = make_newer(&site).await;
    // From here on a write would fail, with another message.
    let name = site.location.database_url.as_ref().unwrap().rsplit('/').next().unwrap();
    let read_only = format!("ALTER DATABASE {name} SET default_transaction_read_only = on");
    store.database.execute(AssertSqlSafe(read_only)).await.unwrap();
    assert_refused(&site.location).await;
    assert_eq!(store.setting(crate::bucket::OWNER).await.unwrap(), None);
}
