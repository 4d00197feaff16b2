//! Blobs as clients get them.

use futures_util::{StreamExt, TryStreamExt};

use super::*;

on_both!(
    a_large_blob_comes_whole_and_a_test_set_not_at_all,
    a_large_blob_that_is_altered_never_comes_whole,
);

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

async fn a_large_blob_that_is_altered_never_comes_whole(site: &Site) {
    let (store, large) = (site.open().await, Blob::new(vec![1; 5_000_000]));
    let bare = Proposal::bare(&named("t"), Shape(Vec::new()), large.clone(), Scale::FIRST);
    store.create(&bare).await.unwrap();
    let object = store.named("t", large.digest).await.unwrap().unwrap().object;

    store.put(&object, vec![2; 5_000_000].into()).await.unwrap();
    let parts: Vec<_> = store.open_blob("t", large.digest).await.unwrap().unwrap().collect().await;
    assert!(matches!(parts[..], [Ok(_), Err(StoreError::Lost(_))]));
    let damage = format!("the weights of version 0: object {object} does not match its hash");
    assert_eq!(store.damage("t").await.unwrap(), [damage]);

    store.put(&object, vec![1; 4_999_999].into()).await.unwrap();
    assert!(matches!(store.open_blob("t", large.digest).await, Err(StoreError::Lost(_))));
}
