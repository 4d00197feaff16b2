//! Stamps raise no false alarm, and what they keep is freed by the blob store's clock.

use std::time::SystemTime;

use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt};

use super::*;
use crate::objects::ORPHAN_AGE;

on_both!(
    the_slowest_round_has_a_stamp_for_each_sum_and_for_its_version,
    nodes_that_stamp_together_know_each_others_stamps,
    a_stamp_that_is_older_than_every_row_is_no_strangers,
    reclaiming_under_a_clock_that_is_ahead_spares_a_new_object,
);

async fn stamp(store: &Store, times: usize) {
    for _ in 0..times {
        store.stamp().await.unwrap();
    }
}

/// As a node that has time to stamp between any two changes. Gives how many stamps it wrote.
async fn catch_up(store: &Store) -> usize {
    let due = usize::from(store.changed().now_or_never().is_some());
    stamp(store, due).await;
    due
}

async fn the_slowest_round_has_a_stamp_for_each_sum_and_for_its_version(site: &Site) {
    let host = Host::start(site, &named("t")).await;
    let (mut cohorts, mut stamps) = (Vec::new(), vec![catch_up(&host.store).await]);
    for _ in 0..2 {
        cohorts.push(host.seal().await.unwrap());
        stamps.push(catch_up(&host.store).await);
    }
    for &cohort in &cohorts {
        host.end(cohort).await.unwrap();
        stamps.push(catch_up(&host.store).await);
    }
    host.commit(&cohorts).await.unwrap();
    stamps.push(catch_up(&host.store).await);
    // The new task, two seals, two sums and the version.
    assert_eq!(stamps, [1, 0, 0, 1, 1, 1]);
    let rows = sqlx::query_scalar::<_, i64>("SELECT COUNT(*) FROM stamps WHERE written = 1");
    assert_eq!(rows.fetch_one(&host.store.database).await.unwrap(), 4);
}

async fn nodes_that_stamp_together_know_each_others_stamps(site: &Site) {
    let store = site.open().await;
    join_all((0..4).map(|_| stamp(&store, 10))).await;
    stamp(&store, 10).await;
    assert_eq!(store.mismatch(), None);
    assert_eq!(store.blobs.list(Some(&"stamps".into())).count().await, 2);
}

async fn a_stamp_that_is_older_than_every_row_is_no_strangers(site: &Site) {
    let store = site.open().await;
    stamp(&store, 5).await;
    store.database.execute("DELETE FROM stamps WHERE number < 3").await.unwrap();
    for (number, differs) in [(2, false), (3, true)] {
        put(&store, &format!("stamps/00000000-{number}-0"), "").await;
        store.compare().await.unwrap();
        assert_eq!(store.mismatch().is_some(), differs);
    }
}

async fn reclaiming_under_a_clock_that_is_ahead_spares_a_new_object(site: &Site) {
    let (store, object) = (site.open().await, format!("{}/{}", random_name(), random_name()));
    put(&store, "stamps/00000000-1-0", "").await;
    put(&store, &object, "its row is on its way").await;
    assert_eq!(store.reclaim(SystemTime::now() + 2 * ORPHAN_AGE).await.unwrap(), Some(0));
    assert!(store.get(&object).await.unwrap().is_some());
}
