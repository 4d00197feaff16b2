//! Retention, and the collection of what no row names.

use std::time::{Instant, SystemTime};

use covey_shared::task::Mode;

use super::*;
use crate::objects::ORPHAN_AGE;
use crate::{CohortState, Unneeded};

const GRACE: Duration = Duration::from_secs(60);

on_both!(
    by_default_every_version_keeps_its_weights,
    retention_spares_the_first_the_published_and_the_latest,
    retention_spares_what_an_asynchronous_round_accepts,
    a_version_that_is_published_in_its_grace_stays,
    weights_that_two_versions_share_stay_with_the_later,
    a_sweep_takes_only_old_orphans_of_our_own,
    a_sweep_stops_at_a_blob_store_that_has_changed_hands,
    only_ended_cohorts_are_forgotten_and_only_after_a_week,
);

impl Host {
    async fn after_rounds(site: &Site, keep_versions: Option<u32>, rounds: u32) -> Self {
        let mut task = named("t");
        task.server.keep_versions = keep_versions;
        let host = Self::start(site, &task).await;
        for _ in 0..rounds {
            host.commit(&[]).await.unwrap();
        }
        host
    }

    async fn prune(&self) {
        let mut unneeded = Unneeded::default();
        unneeded.prune(&self.store, &self.task, Duration::ZERO, Instant::now()).await.unwrap();
    }

    async fn publish(&self, version: i64) {
        let update = sqlx::query("UPDATE runs SET published = $1").bind(version);
        update.execute(&self.store.database).await.unwrap();
    }

    /// What the blob store itself holds of versions, in order.
    async fn stored(&self) -> String {
        let mut texts = Vec::new();
        for object in self.store.objects(|_| true).await.unwrap() {
            let bytes = self.store.get(&object).await.unwrap().unwrap();
            texts.push(String::from_utf8_lossy(&bytes).into_owned());
        }
        texts.retain(|text| text.starts_with(char::is_lowercase));
        texts.sort();
        texts.join(", ")
    }
}

async fn by_default_every_version_keeps_its_weights(site: &Site) {
    let host = Host::after_rounds(site, None, 3).await;
    host.prune().await;
    let kept = "graph, quantized 3, state 3, weights 0, weights 1, weights 2, weights 3";
    assert_eq!(host.stored().await, kept);
}

async fn retention_spares_the_first_the_published_and_the_latest(site: &Site) {
    let host = Host::after_rounds(site, Some(2), 7).await;
    let other = Host::of_new(&host.store, &host.node, &named("other")).await;
    other.commit(&[]).await.unwrap();
    host.publish(3).await;
    host.prune().await;
    for version in 0..=7 {
        let head = host.store.version("t", version).await.unwrap().expect("its row stays");
        let is_retained = host.store.open_blob("t", head.weights).await.unwrap().is_some();
        assert_eq!(is_retained, [0, 3, 6, 7].contains(&version), "version {version}");
        host.store.blob("t", head.data).await.unwrap();
    }
    let both = "graph, graph, quantized 1, quantized 7, state 1, state 7, weights 0, weights 0, \
                weights 1, weights 3, weights 6, weights 7";
    assert_eq!(host.stored().await, both);
}

async fn retention_spares_what_an_asynchronous_round_accepts(site: &Site) {
    let mut task = named("t");
    (task.server.keep_versions, task.round.mode, task.round.max_staleness) =
        (Some(1), Mode::Async, 2);
    let host = Host::start(site, &task).await;
    for _ in 0..5 {
        host.commit(&[]).await.unwrap();
    }
    host.prune().await;
    let kept = "graph, quantized 3, quantized 4, quantized 5, state 5, weights 0, weights 3, \
                weights 4, weights 5";
    assert_eq!(host.stored().await, kept);
}

async fn a_version_that_is_published_in_its_grace_stays(site: &Site) {
    let host = Host::after_rounds(site, Some(1), 3).await;
    let (mut unneeded, began) = (Unneeded::default(), Instant::now());
    let mut prune = async |time| unneeded.prune(&host.store, &host.task, GRACE, began + time).await;
    assert_eq!(prune(Duration::ZERO).await.unwrap(), 0);
    host.commit(&[]).await.unwrap();
    assert_eq!(prune(GRACE / 2).await.unwrap(), 0);

    // Even if that comes between finding its weights unneeded and deleting them.
    let found = host.store.unneeded_blobs(&host.task).await.unwrap();
    assert!(found.contains(&weights(2).digest.to_string()));
    host.publish(2).await;
    let late = [weights(2).digest.to_string()].into();
    assert_eq!(host.store.prune(&host.task, &late).await.unwrap(), 0);

    assert_eq!(prune(GRACE).await.unwrap(), 5);
    let kept = "graph, quantized 3, quantized 4, state 3, state 4, weights 0, weights 2, \
                weights 3, weights 4";
    assert_eq!(host.stored().await, kept);
}

async fn weights_that_two_versions_share_stay_with_the_later(site: &Site) {
    let host = Host::after_rounds(site, Some(1), 2).await;
    for _ in 0..2 {
        // The first time, the task still has these weights. The second time, they were pruned.
        let mut back = host.next(&[]).await;
        (back.head.weights, back.blobs[0]) = (weights(1).digest, weights(1).into());
        host.store.commit(&host.task, &mut back).await.unwrap();
        host.prune().await;
        host.store.sweep(SystemTime::now() + 2 * ORPHAN_AGE).await.unwrap();
        assert_eq!(host.store.blob("t", weights(1).digest).await.unwrap().bytes, "weights 1");

        host.commit(&[]).await.unwrap();
        host.prune().await;
        assert!(!host.stored().await.contains("weights 1"));
    }
}

async fn a_sweep_takes_only_old_orphans_of_our_own(site: &Site) {
    let host = Host::after_rounds(site, None, 0).await;
    let (store, id, cohort) = (&host.store, &host.task.id, host.summed().await);
    let gone = Host::of_new(store, &host.node, &named("gone")).await;
    store.database.execute("DELETE FROM tasks WHERE name = 'gone'").await.unwrap();
    let name = random_name();
    put(store, &format!("{id}/{name}"), "crashed").await;
    put(store, &format!("{id}/sums/{name}"), "crashed").await;
    let strangers = ["notes.txt".into(), format!("{id}/notes"), format!("other/{id}/{name}")];
    for object in &strangers {
        put(store, object, "not ours").await;
    }
    let half_written = store.blob_folder.as_ref().map(|root| root.join(format!("{id}/{name}#1")));
    half_written.iter().for_each(|path| std::fs::write(path, "half").unwrap());

    assert_eq!(store.sweep(SystemTime::now() + ORPHAN_AGE / 2).await.unwrap(), 0);
    assert!(half_written.iter().all(|path| path.exists()));
    assert_eq!(store.sweep(SystemTime::now() + 2 * ORPHAN_AGE).await.unwrap(), 2 + 3);
    assert!(half_written.iter().all(|path| !path.exists()));
    assert!(store.blob_folder.iter().all(|root| !root.join(&gone.task.id).exists()));

    assert_eq!(host.stored().await, "graph, weights 0");
    for object in &strangers {
        assert_eq!(store.get(object).await.unwrap().unwrap(), "not ours");
    }
    let Some(CohortState::Summed(_, sum)) = store.cohort_state("t", cohort).await.unwrap() else {
        panic!()
    };
    assert_eq!(store.sum(&sum).await.unwrap().sum, [1.5, -2.0]);
}

async fn a_sweep_stops_at_a_blob_store_that_has_changed_hands(site: &Site) {
    let store = site.open().await;
    let object = format!("{}/{}", random_name(), random_name());
    put(&store, &object, "another's").await;
    put(&store, crate::bucket::OWNER, "another").await;
    assert!(store.sweep(SystemTime::now() + 2 * ORPHAN_AGE).await.is_err());
    assert!(store.get(&object).await.unwrap().is_some());
}

async fn only_ended_cohorts_are_forgotten_and_only_after_a_week(site: &Site) {
    let host = Host::after_rounds(site, None, 0).await;
    let cohorts =
        [host.summed().await, host.summed().await, host.summed().await, host.seal().await.unwrap()];
    host.commit(&cohorts[..1]).await.unwrap();
    host.store.abandon(&host.task, &cohorts[1..2], "a cause").await.unwrap();
    let in_days = |days: u64| SystemTime::now() + Duration::from_secs(days * 24 * 60 * 60);
    assert_eq!(host.store.forget_cohorts(in_days(6)).await.unwrap(), 0);
    assert_eq!(host.store.forget_cohorts(in_days(8)).await.unwrap(), 2);
    for (cohort, is_known) in cohorts.into_iter().zip([false, false, true, true]) {
        assert_eq!(host.store.cohort_state("t", cohort).await.unwrap().is_some(), is_known);
    }
    assert_eq!(host.store.subject("t", member("ann").receipt).await.unwrap().uploads, 4);
}
