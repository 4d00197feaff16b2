//! Rotating a helper's signing key, and backing it up apart from the batches.

use std::os::unix::fs::PermissionsExt;

use covey_shared::batch::{HelperKey, Terms};
use serde_json::Value;

use super::support::*;

async fn rotates(site: &Site) {
    let running = site.start(&[]);
    let helper = site.handle(&running).await;
    let (old, early) = (running.key.to_string(), terms(&helper));
    let signed = helper.open(&early).await.unwrap();
    assert_fails(site.run(&["key", "retire", &old]), "no other key signs");

    let added = site.run(&["key", "add"]).unwrap();
    let new: HelperKey = added.trim().strip_prefix("key ").unwrap().parse().unwrap();
    helper.open(&terms(&helper)).await.unwrap();
    helper.open(&Terms { helper: new, ..terms(&helper) }).await.unwrap();
    site.run(&["key", "export", "both.keys"]).unwrap();

    assert_eq!(site.run(&["key", "retire", &old]).unwrap(), format!("retired {old}\n"));
    assert_refused(helper.open(&terms(&helper)).await, "does not sign with the key");
    assert_eq!(release(&helper, &early, &reports(&signed, 3)).await.unwrap(), [6, 6, 6, 6, 6, 3]);
    // An old backup does not bring a retired key back.
    assert_eq!(site.run(&["key", "import", "both.keys"]).unwrap(), format!("imported {new}\n"));
    let listed = site.run(&["key", "list", "--json"]).unwrap();
    let rows = listed.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let rows = Vec::from_iter(rows.map(|row| (row["key"].clone(), row["retired"].is_string())));
    assert_eq!(rows, [(old.into(), true), (new.to_string().into(), false)]);
    drop(running);
    assert_eq!(site.start(&[]).key, new);
}

#[tokio::test]
async fn a_key_is_rotated_while_the_helper_runs_on_sqlite() {
    let site = Site::sqlite().await;
    rotates(&site).await;
    let backup = std::fs::read_to_string(site.path("both.keys")).unwrap();
    let stored = contents(&site.path("helper-data"));
    let is_stored = |line: &str| stored.contains(line.split_once(' ').unwrap().1);
    assert_eq!(Vec::from_iter(backup.lines().skip(1).map(is_stored)), [false, true]);
}

#[tokio::test]
async fn a_key_is_rotated_while_the_helper_runs_on_postgresql() {
    rotates(&Site::postgres().await).await;
}

#[tokio::test]
async fn a_backup_restores_the_key_and_no_batch() {
    let (site, restored) = (Site::sqlite().await, Site::sqlite().await);
    assert_fails(site.run(&["key", "list"]), "is no helper's data folder");
    let running = site.start(&[]);
    let helper = site.handle(&running).await;
    let terms = terms(&helper);
    let all = reports(&helper.open(&terms).await.unwrap(), 3);
    let file = site.path("backup.keys");
    let name = file.to_str().unwrap();
    site.run(&["key", "export", name]).unwrap();
    assert_fails(site.run(&["key", "export", name]), "exists");
    for path in [&file, &site.path("helper-data/helper.sqlite")] {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }

    // A helper on the wrong folder must not make the aggregator give its reports up.
    let mistaken = site.start(&["--data-dir", "elsewhere"]);
    let mistaken_helper = site.handle(&mistaken).await;
    assert_away(mistaken_helper.verify(&terms, &[]).await, "has never had the key");
    assert_away(release(&mistaken_helper, &terms, &all).await, "has never had the key");

    let text = std::fs::read_to_string(&file).unwrap();
    std::fs::write(restored.path("cut.keys"), &text[..text.len() - 3]).unwrap();
    assert_fails(restored.run(&["key", "import", "cut.keys"]), "line 2 is not a key");
    restored.run(&["key", "import", name]).unwrap();
    let again = restored.start(&[]);
    assert_eq!(again.key, running.key);
    assert_refused(release(&restored.handle(&again).await, &terms, &all).await, "no such batch");
}
