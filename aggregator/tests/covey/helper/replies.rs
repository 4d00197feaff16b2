//! What an aggregator makes of a server that does not answer as its helper should.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::http::StatusCode;
use axum::routing::any;
use covey_helper::HelperError;
use covey_shared::batch::{BatchKey, SigningKey, Terms};
use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;
use serde_json::json;

use super::support::*;

#[tokio::test]
async fn no_reply_is_believed_unchecked_and_no_redirect_is_followed() {
    let next = Arc::new(Mutex::new((StatusCode::OK, Vec::new())));
    let (reply, followed) = (next.clone(), Arc::new(AtomicBool::new(false)));
    let is_followed = followed.clone();
    let answer = move |_: bytes::Bytes| async move {
        let (status, body) = reply.lock().unwrap().clone();
        (status, [("location", "/elsewhere")], body)
    };
    let elsewhere = any(move || async move { followed.store(true, Ordering::Relaxed) });
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let mock = Router::new().route("/elsewhere", elsewhere).fallback(answer);
    tokio::spawn(axum::serve(listener, mock).into_future());
    let answers =
        |status: u16, body: Vec<u8>| *next.lock().unwrap() = (status.try_into().unwrap(), body);

    let (site, rng) = (Site::sqlite().await, &mut UnwrapErr(SysRng));
    let (own, other) = (SigningKey::random(rng), SigningKey::random(rng));
    let helper = site.handle_at(&url, own.public(), with_token(TOKEN)).await;
    let (terms, key) = (terms(&helper), BatchKey::random(rng).public());
    let good = own.sign(terms.clone(), key);
    answers(200, json!(good).to_string().into());
    assert_eq!(helper.open(&terms).await.unwrap(), good);
    let mut other_key = good.clone();
    other_key.key = BatchKey::random(rng).public();
    for signed in [
        other_key,
        other.sign(terms.clone(), key),
        other.sign(Terms { helper: other.public(), ..terms.clone() }, key),
        own.sign(Terms { min_reports: 1, ..terms.clone() }, key),
    ] {
        answers(200, json!(signed).to_string().into());
        assert_away(helper.open(&terms).await, "did not sign");
    }

    let list = parts(&reports(&good, 3));
    for body in [vec![1, 1], vec![1, 1, 1, 1], vec![1, 2, 1], vec![b' '; 1 << 20]] {
        answers(200, body);
        assert_away(helper.verify(&terms, &list).await, "does not answer as");
        assert_away(helper.open(&terms).await, "does not answer as");
        assert_away(helper.release(&terms, &list).await, "");
    }

    // Only the helper's own word that a batch is over may cost its reports.
    let refusal = |code| json!({ "code": code, "message": "one\nline" }).to_string().into_bytes();
    for (status, body) in [
        (307, refusal("late")),
        (404, refusal("not-found")),
        (409, b"<h1>Conflict</h1>".to_vec()),
        (502, Vec::new()),
    ] {
        answers(status, body);
        assert_away(helper.release(&terms, &list).await, "");
    }
    assert!(!is_followed.load(Ordering::Relaxed));
    answers(409, refusal("late"));
    assert_eq!(helper.verify(&terms, &list).await, Err(HelperError::Refused("one line".into())));
}
