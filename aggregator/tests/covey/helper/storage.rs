//! What is left of a batch in a helper's files, and in the copies of an aggregator's.

use std::path::Path;

use covey_helper::Helper;
use covey_shared::batch::Terms;
use covey_store::{Location, Store};

use super::support::*;
use crate::support::covey;

/// Enough batches that the table's pages split and merge.
async fn erases_keys(helper: &Helper, file: &Path) {
    let mut batches = Vec::new();
    for _ in 0..24 {
        batches.push(helper.open(&terms(helper)).await.unwrap());
    }
    let secrets = secrets(file, "helper_batches").await;
    for (i, signed) in batches.iter().enumerate() {
        match i % 6 {
            0 => {}
            1 => drop(release(helper, &signed.terms, &reports(signed, 3)).await.unwrap()),
            _ => helper.discard(&signed.terms).await.unwrap(),
        }
    }
    let stored = contents(file.parent().unwrap());
    let is_stored = Vec::from_iter(secrets.iter().map(|secret| stored.contains(secret)));
    assert_eq!(is_stored, Vec::from_iter((0..24).map(|i| i % 6 == 0)));
}

#[tokio::test]
async fn no_file_of_a_running_helper_holds_an_erased_key() {
    let site = Site::sqlite().await;
    let running = site.start(&[]);
    erases_keys(&site.handle(&running).await, &site.path("helper-data/helper.sqlite")).await;
    erases_keys(&embedded(&site.store).await, &site.path("covey-data/covey.sqlite")).await;
}

#[tokio::test]
#[ignore = "it waits for batches to expire"]
async fn expiry_erases_a_key_and_keeps_an_answer() {
    let site = Site::sqlite().await;
    let running = site.start(&[]);
    let helper = site.handle(&running).await;
    let [released, left] = [(); 2].map(|()| Terms { expiry: now() + 10, ..noised_terms(&helper) });
    let [first, second] = [helper.open(&released).await, helper.open(&left).await]
        .map(|signed| reports(&signed.unwrap(), 3));
    let sum = release(&helper, &released, &first).await.unwrap();
    let secret = &secrets(&site.path("helper-data/helper.sqlite"), "helper_batches").await[0];
    until("one has expired", async || {
        running.metric("covey_helper_expired_batches_total").await == 1.0
    })
    .await;
    assert!(!contents(&site.path("helper-data")).contains(secret));
    assert_refused(release(&helper, &left, &second).await, "no such batch");
    assert_refused(helper.open(&left).await, "have expired");
    assert_eq!(release(&helper, &released, &first).await.unwrap(), sum);
}

#[tokio::test]
async fn an_embedded_batch_survives_a_restart_and_a_move_and_is_in_no_backup() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name| Location::folder(&folder.path().join(name));
    let store = Store::open(&at("covey-data")).await.unwrap();
    let helper = embedded(&store).await;
    let terms = terms(&helper);
    let all = reports(&helper.open(&terms).await.unwrap(), 3);
    outcome(&mut covey(folder.path(), &["backup", "backup"])).unwrap();
    store.close().await;

    let has_batch = async |location: &Location| {
        let store = Store::open(location).await.unwrap();
        let again = embedded(&store).await;
        assert_eq!(again.key(), helper.key());
        let verified = again.verify(&terms, &parts(&all)).await;
        store.close().await;
        verified.map(|opened| assert_eq!(opened, [true; 3]))
    };
    has_batch(&at("covey-data")).await.unwrap();
    assert_refused(has_batch(&at("backup")).await, "no such batch");

    let (database, blobs) =
        (new_database().await, format!("file://{}/blobs", folder.path().display()));
    let args = ["move", "--database-url", &database, "--blob-url", &blobs];
    outcome(&mut covey(folder.path(), &args)).unwrap();
    assert_refused(has_batch(&at("covey-data")).await, "no such batch");
    let mut beside = covey(folder.path(), &["helper", "key", "list", "--database-url", &database]);
    assert_fails(outcome(&mut beside), "is an aggregator's");
    let cluster = Location { database_url: Some(database), blob_url: Some(blobs), ..at("unused") };
    let moved = embedded(&Store::open(&cluster).await.unwrap()).await;
    assert_eq!(release(&moved, &terms, &all).await.unwrap(), [6, 6, 6, 6, 6, 3]);
}
