//! Blobs as clients get them.

use futures_util::TryStreamExt;

use super::*;

on_both!(a_large_blob_comes_whole_and_a_test_set_not_at_all);

async fn a_large_blob_comes_whole_and_a_test_set_not_at_all(site: &Site) {
    let store = site.open().await;
    let large = Blob::new(Vec::from_iter((0..9_000_001u32).map(|at| (at % 251) as u8)));
    let bare = Proposal::bare(&named("t"), Shape(Vec::new()), large.clone(), Scale::FIRST);
    let test = Blob::new("x,y");
    store.create(&Proposal { test: Some(test.clone()), ..bare }).await.unwrap();

    let parts = store.open_blob("t", large.digest).await.unwrap().unwrap();
    assert!(parts.try_collect::<Vec<_>>().await.unwrap().concat() == large.bytes);
    assert!(store.open_blob("t", test.digest).await.unwrap().is_none());
}
