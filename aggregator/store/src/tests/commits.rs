//! Compare-and-swap, fencing, and what happens at the same time.

use futures_util::future::join_all;

use super::*;
use crate::CohortState;

on_both!(
    a_round_is_stored_whole_and_outlives_the_process,
    a_commit_that_is_repeated_or_raced_makes_one_version,
    a_sum_counts_in_one_version_only,
    a_node_without_its_lease_can_write_nothing,
    a_host_that_has_missed_a_change_cannot_commit,
    of_those_that_start_together_one_creates_each_thing,
    any_name_is_only_text,
    a_damaged_object_is_never_taken_for_a_blob,
);

async fn a_round_is_stored_whole_and_outlives_the_process(site: &Site) {
    let host = Host::start(site, &named("t")).await;
    let cohort = host.summed().await;
    let Some(CohortState::Summed(_, sum)) = host.store.cohort_state("t", cohort).await.unwrap()
    else {
        panic!()
    };
    assert_eq!(host.store.sum(&sum).await.unwrap().sum, [1.5, -2.0]);
    host.commit(&[cohort]).await.unwrap();
    host.store.clone().close().await;
    drop(host);

    let store = site.open().await;
    let head = store.head("t").await.unwrap();
    assert_eq!((head.version, head.round), (1, 1));
    assert_eq!(store.blob("t", head.weights).await.unwrap().bytes, "weights 1");
    assert_eq!(store.blob("t", head.optimizer.unwrap()).await.unwrap().bytes, "state 1");
    assert!(matches!(
        store.cohort_state("t", cohort).await,
        Ok(Some(CohortState::Committed { version: 1 }))
    ));
    for (name, uploads) in [("ann", 1), ("bob", 1), ("cy", 0)] {
        let digest = member(name).receipt;
        assert_eq!(store.has_counted(cohort, digest).await.unwrap(), uploads == 1);
        assert_eq!(store.subject("t", digest).await.unwrap().uploads, uploads);
    }
}

async fn a_commit_that_is_repeated_or_raced_makes_one_version(site: &Site) {
    let host = Host::start(site, &named("t")).await;
    let cohorts = [host.summed().await];
    let mut commits = join_all((0..6).map(|_| host.next(&cohorts))).await;
    for _ in 0..2 {
        let results = commits.iter_mut().map(|commit| host.store.commit(&host.task, commit));
        join_all(results).await.into_iter().for_each(Result::unwrap);
    }
    let head = host.head().await;
    assert_eq!(head.version, 1);
    assert_eq!(host.store.blob("t", head.weights).await.unwrap().bytes, "weights 1");
}

async fn a_sum_counts_in_one_version_only(site: &Site) {
    let host = Host::start(site, &named("t")).await;
    let (first, second, running) = (host.summed().await, host.summed().await, host.seal().await);
    assert!(is_superseded(host.end(first).await));
    host.commit(&[first]).await.unwrap();
    assert!(is_superseded(host.commit(&[second, first]).await));
    assert!(is_superseded(host.commit(&[second, running.unwrap()]).await));

    // Those attempts left nothing behind, and the sum that they had reached is still good.
    assert_eq!(host.head().await.version, 1);
    assert!(host.store.open_blob("t", weights(2).digest).await.unwrap().is_none());
    host.commit(&[second]).await.unwrap();
    assert_eq!(host.head().await.version, 2);
}

async fn a_node_without_its_lease_can_write_nothing(site: &Site) {
    let old = Host::start(site, &named("t")).await;
    let (store, summed, running) = (&old.store, old.summed().await, old.seal().await.unwrap());
    let seen = store.nodes().await.unwrap().remove(0);
    assert!(store.beat(&old.node, false).await.unwrap());
    assert!(!store.expel(&seen).await.unwrap(), "it has beaten since");
    assert!(store.expel(&store.nodes().await.unwrap()[0]).await.unwrap());

    assert!(!store.beat(&old.node, false).await.unwrap());
    assert!(is_superseded(old.seal().await));
    assert!(is_superseded(old.end(running).await));
    assert!(is_superseded(old.commit(&[summed]).await));

    let new = Host::claim(store, &add_node(store).await, "t").await;
    assert!(is_superseded(old.commit(&[summed]).await));
    store.fail_lost_cohorts(&new.task).await.unwrap();
    assert!(matches!(store.cohort_state("t", running).await, Ok(Some(CohortState::Failed { .. }))));
    new.commit(&[summed]).await.unwrap();
    assert_eq!(new.head().await.version, 1);
}

async fn a_host_that_has_missed_a_change_cannot_commit(site: &Site) {
    let host = Host::start(site, &named("t")).await;
    let rival = Host::claim(&host.store, &NodeId("rival".into()), "t").await;
    assert_eq!(rival.task.host.as_ref(), Some(&host.node), "a lease that holds is not taken");

    update(&host.store, &Task { rounds: Some(7), ..named("t") }).await;
    assert!(is_superseded(host.commit(&[]).await));
    let host = Host::claim(&host.store, &host.node, "t").await;
    assert_eq!(host.task.task.rounds, Some(7));
    host.commit(&[]).await.unwrap();
}

async fn of_those_that_start_together_one_creates_each_thing(site: &Site) {
    let opened = join_all((0..4).map(|_| Store::open(&site.location))).await;
    let (stores, refused): (Vec<_>, Vec<_>) = opened.into_iter().partition(Result::is_ok);
    let causes: Vec<_> =
        refused.into_iter().map(|each| format!("{:#}", each.err().unwrap())).collect();
    assert_eq!(
        causes.len(),
        if site.location.database_url.is_some() { 0 } else { 3 },
        "{causes:?}"
    );
    assert!(causes.iter().all(|cause| cause.contains("another `covey` is using it")));

    let stores: Vec<Store> = stores.into_iter().flatten().collect();
    let (four, task) = (|| stores.iter().cycle().take(4), named("t"));
    let created = join_all(four().map(|store| create(store, &task))).await;
    assert_eq!(created.iter().filter(|&&created| created).count(), 1);
    let secrets = join_all(four().map(async |store| store.secret("s").await.unwrap())).await;
    assert!(secrets.iter().all(|secret| *secret == secrets[0]));
    assert_eq!(stores[0].blob("t", weights(0).digest).await.unwrap().bytes, "weights 0");
}

async fn any_name_is_only_text(site: &Site) {
    let names = [
        "t",
        "T",
        "%",
        "_",
        "../../t",
        "a/b\\c",
        "'; DROP TABLE tasks; --",
        "$1",
        "é",
        "e\u{301}",
        "🐧",
    ];
    let store = site.open().await;
    let node = add_node(&store).await;
    for (rounds, name) in names.iter().enumerate() {
        let host = Host::of_new(&store, &node, &named(name)).await;
        for _ in 0..rounds % 3 {
            host.commit(&[host.summed().await]).await.unwrap();
        }
    }
    for (rounds, name) in names.iter().enumerate() {
        let head = store.head(name).await.unwrap();
        assert_eq!(head.version as usize, rounds % 3, "{name}");
        assert_eq!(store.task(name).await.unwrap().unwrap().name(), *name);
        assert_eq!(
            store.blob(name, head.weights).await.unwrap().bytes,
            weights(head.version).bytes
        );
    }
    // Every object has a name of the usual form: three for each task, and three for each round.
    assert_eq!(store.objects(|_| true).await.unwrap().len(), 3 * 11 + 3 * 10);
}

async fn a_damaged_object_is_never_taken_for_a_blob(site: &Site) {
    let Host { store, .. } = Host::start(site, &named("t")).await;
    for object in store.objects(|_| true).await.unwrap() {
        put(&store, &object, "weights 9").await;
    }
    assert!(matches!(store.blob("t", weights(0).digest).await, Err(StoreError::Lost(_))));
}
