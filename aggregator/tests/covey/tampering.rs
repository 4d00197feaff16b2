//! The SDK's client, behind a proxy that alters one of the aggregator's replies.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use axum::http::{Method, StatusCode, Uri};
use bytes::Bytes;
use covey_client::{AbortHandle, Client, ClientOptions, Error, Job, Progress, SessionOptions};
use covey_engine::{Backend, Dataset, Graph, Values};
use covey_sdk::Engine;
use covey_shared::Digest;
use covey_shared::secagg::Sizing;
use covey_shared::wire::{Outcome, Reply};
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::sync::Notify;

use crate::support::{Server, fixture, task_folder};

/// A round of four, of which the SDK's client is one.
struct Round {
    server: Server,
    _folder: TempDir,
}

/// How the SDK's client fared.
struct Session {
    error: Option<Error>,
    /// The routes of its posts that carry a secret.
    sent: Vec<String>,
    /// Why each round that it missed went on without it.
    missed: Vec<String>,
}

impl Round {
    fn new() -> Self {
        let folder = task_folder("dense.onnx", "[round]\nclients = 4\nstep_timeout = '1m'");
        Self { server: Server::start(&folder), _folder: folder }
    }

    /// The other three clients.
    async fn others(&self) -> Vec<Outcome> {
        let update = vec![0.25; self.server.weights().await.len()];
        self.server.round(&vec![(update, 1); 3]).await
    }

    /// Trains until an error, or until it has missed that many rounds. `alter` gets each request's
    /// path and reply.
    async fn session(
        &self,
        misses: usize,
        alter: impl Fn(&str, Vec<u8>) -> Vec<u8> + Clone + Send + Sync + 'static,
    ) -> Session {
        let sent = Arc::new(Mutex::new(Vec::new()));
        let (http, url, log) = (self.server.http.clone(), self.server.url.clone(), sent.clone());
        let forward = move |method: Method, uri: Uri, body: Bytes| async move {
            let route = uri.path().rsplit('/').next().unwrap();
            if ["share", "upload", "unmask"].contains(&route) {
                log.lock().unwrap().push(route.to_string());
            }
            let response = http.request(method, format!("{url}{uri}")).body(body).send().await;
            let response = response.unwrap();
            let mut status = response.status();
            let original = response.bytes().await.unwrap();
            let altered = alter(uri.path(), original.to_vec());
            if altered != original {
                status = StatusCode::OK;
            }
            (status, altered)
        };
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(forward)).into_future());

        let ((stop, registration), mut missed) = (AbortHandle::new_pair(), Vec::new());
        let on_progress = |progress| {
            if let Progress::Missed { cause } = progress {
                missed.push(cause);
                if missed.len() == misses {
                    stop.abort();
                }
            }
        };
        let client = Client::connect(&proxy, ClientOptions::default()).unwrap();
        let (options, engine) = (SessionOptions::default(), Engine::new(Backend::Cpu));
        let job = Job::train(engine.trainer("t", |_| async { Ok(examples()) }, None), None);
        let result = client.run("t", job, &options, registration, on_progress);
        let error = result.await.err();
        let sent = sent.lock().unwrap().clone();
        Session { error, sent, missed }
    }
}

fn examples() -> Dataset {
    let graph = Graph::from_onnx(&std::fs::read(fixture("dense.onnx")).unwrap()).unwrap();
    let input = &graph.inputs()[0];
    Dataset {
        inputs: vec![(input.name.clone(), Values::F32(vec![0.5; input.row_len()]))],
        labels: Some(Values::I32(vec![1])),
        weights: None,
    }
}

/// The session of a client whose cohort is left to itself afterwards.
async fn session_with(alter: fn(&str, Vec<u8>) -> Vec<u8>) -> Session {
    let round = Round::new();
    let others = async {
        round.others().await;
        std::future::pending().await
    };
    tokio::select! {
        session = round.session(1, alter) => session,
        session = others => session,
    }
}

fn edit(bytes: Vec<u8>, alter: impl FnOnce(&mut Reply)) -> Vec<u8> {
    let Ok(mut reply) = Reply::decode(&bytes) else { return bytes };
    alter(&mut reply);
    reply.encode()
}

#[track_caller]
fn assert_left(session: &Session, code: &str, cause: &str, sent: &[&str]) {
    let error = session.error.as_ref().expect("the client did not notice");
    assert!(error.code() == code && error.to_string().contains(cause), "{}: {error}", error.code());
    assert_eq!(session.sent, sent);
}

#[tokio::test]
async fn a_weakened_threshold_gets_no_share() {
    let session = session_with(|_, bytes| {
        edit(bytes, |reply| {
            if let Reply::Roster(roster, _) = reply {
                roster.sizing = Sizing::new(4, 3, 2, 1).unwrap();
            }
        })
    });
    assert_left(&session.await, "policy", "threshold", &[]);
}

#[tokio::test]
async fn an_invalid_point_gets_no_share() {
    let session = session_with(|_, mut bytes| {
        if let Ok(Reply::Roster(roster, _)) = Reply::decode(&bytes) {
            let [_, point] = roster.peers[0].keys.to_bytes();
            let start = bytes.windows(point.len()).position(|window| window == point).unwrap();
            bytes[start + 64] ^= 1;
        }
        bytes
    });
    assert_left(&session.await, "protocol", "not a point", &[]);
}

#[tokio::test]
async fn a_thinned_inbox_gets_no_upload() {
    let session = session_with(|_, bytes| {
        edit(bytes, |reply| {
            if let Reply::Inbox(inbox) = reply {
                inbox.truncate(1);
            }
        })
    });
    assert_left(&session.await, "protocol", "too few neighbours", &["share"]);
}

#[tokio::test]
async fn a_second_dropout_list_gets_no_second_reveal() {
    let session = session_with(|_, bytes| {
        edit(bytes, |reply| {
            if let Reply::Outcome(_) = reply {
                *reply = Reply::Dropouts(vec![0]);
            }
        })
    });
    assert_left(&session.await, "protocol", "wrong kind of reply", &["share", "upload", "unmask"]);
}

#[tokio::test]
async fn a_closed_task_ends_the_session_even_if_its_reason_spells_an_error_code() {
    for reason in ["late", "conflict"] {
        let close = move |_: &str, bytes| {
            edit(bytes, |reply| {
                if let Reply::Plan(_) = reply {
                    *reply = Reply::Closed { reason: reason.into(), version: 0 };
                }
            })
        };
        let Session { error, missed, .. } = Round::new().session(1, close).await;
        assert!(error.is_none() && missed.is_empty(), "{reason}: {error:?}, {missed:?}");
    }
}

#[tokio::test]
async fn a_download_that_is_not_the_plans_model_is_not_trained() {
    let session = session_with(|path, mut bytes| {
        if path.contains("/blobs/") {
            bytes[0] ^= 1;
        }
        bytes
    });
    assert_left(&session.await, "protocol", "does not match its hash", &[]);
}

#[tokio::test]
async fn a_client_that_is_given_a_different_model_cannot_be_summed() {
    let round = Round::new();
    let old = round.server.weights().await;
    let other = vec![0; 4 * old.len()];
    let digest = Digest::of(&other);
    let swap = move |path: &str, bytes| {
        if path.ends_with(&digest.to_string()) {
            return other.clone();
        }
        edit(bytes, |reply| {
            if let Reply::Plan(plan) = reply {
                plan.model.weights = digest;
            }
        })
    };
    let (session, outcomes) = tokio::join!(round.session(1, swap), round.others());
    assert!(
        matches!(&outcomes[0], Outcome::Aborted { cause } if session.missed == [cause.clone()])
    );
    assert!(session.missed[0].contains("too few clients revealed"), "{:?}", session.missed);
    assert_eq!(round.server.weights().await, old);
}

#[tokio::test]
async fn a_client_whose_stray_advert_made_it_a_member_starts_again() {
    let (round, left) = (Round::new(), Arc::new(Notify::new()));
    let (misled, leaving) = (Arc::new(AtomicBool::new(false)), left.clone());
    // The client polls a cohort that does not exist, and so advertises a second time.
    let mislead = move |path: &str, bytes| {
        if path.ends_with("/leave") {
            leaving.notify_one();
        }
        edit(bytes, |reply| {
            if let Reply::Joined { cohort, .. } = reply
                && !misled.swap(true, Ordering::Relaxed)
            {
                cohort.0[0] ^= 1;
            }
        })
    };
    let others = async {
        left.notified().await;
        round.others().await
    };
    let (session, _) = tokio::join!(round.session(3, mislead), others);
    assert!(
        session.error.is_none() && session.missed[1].contains("another advertise"),
        "{:?}",
        session.missed
    );
    assert_eq!(round.server.status().await["history"][0]["clients"], 4);
}
