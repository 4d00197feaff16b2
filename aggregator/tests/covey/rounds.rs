//! Rounds over HTTP, with chosen updates.

use std::io::Write;
use std::net::TcpStream;

use covey_shared::secagg::Step;
use covey_shared::wire::{Outcome, Reply, Request};
use futures_util::future::join_all;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use crate::support::{Member, Server, task_folder};

pub fn updates(length: usize, counts: &[u64], scale: f32) -> Vec<(Vec<f32>, u64)> {
    let rng = &mut StdRng::seed_from_u64(counts[0]);
    counts
        .iter()
        .map(|&count| ((0..length).map(|_| rng.random_range(-scale..scale)).collect(), count))
        .collect()
}

/// The relative L2 error of the change from `old` to `new`, against `rate` times the weighted mean.
pub fn error(old: &[f32], new: &[f32], clients: &[(Vec<f32>, u64)], rate: f64) -> f64 {
    let total: u64 = clients.iter().map(|(_, count)| count).sum();
    let (mut error, mut norm) = (0.0, 0.0);
    for i in 0..old.len() {
        let mean =
            clients.iter().map(|(update, count)| f64::from(update[i]) * *count as f64).sum::<f64>()
                / total as f64;
        error += (f64::from(new[i]) - f64::from(old[i]) - rate * mean).powi(2);
        norm += (rate * mean).powi(2);
    }
    (error / norm).sqrt()
}

#[tokio::test]
async fn commits_the_weighted_mean_or_says_why_not_and_recovers() {
    let folder = task_folder("dense.onnx", "[round]\nclients = 4");
    let server = Server::start(&folder);
    let (mixed, few, many) = ([1, 20, 3_000, 60_000], [1, 1, 2, 1], [60_000; 4]);
    let rounds = [
        (mixed, "ok"),
        (mixed, "ok"),
        (few, "coarse"),
        (few, "ok"),
        (few, "ok"),
        (many, "saturated"),
        (many, "ok"),
    ];
    for (index, (counts, precision)) in rounds.into_iter().enumerate() {
        let old = server.weights().await;
        let clients = updates(old.len(), &counts, 0.05);
        let outcomes = server.round(&clients).await;
        assert_eq!(
            outcomes,
            vec![Outcome::Committed { version: index as u32 + 1, counted: true }; 4]
        );
        let record = &server.status().await["history"][index];
        let summary =
            json!([record["precision"], record["clients"], record["examples"], record["loss"]]);
        assert_eq!(
            summary,
            json!([precision, 4, counts.iter().sum::<u64>(), 2.0]),
            "round {}",
            index + 1
        );
        let error = error(&old, &server.weights().await, &clients, 1.0);
        assert!(precision != "ok" || error <= 1e-3, "round {}: {error}", index + 1);
    }
}

#[tokio::test]
async fn a_hundred_clients_use_the_sparse_graph_and_the_server_rate() {
    let folder = task_folder(
        "dense.onnx",
        "[round]\nclients = 100\nstep_timeout = \"1m\"\n[server]\nlearning_rate = 0.5",
    );
    let server = Server::start(&folder);
    let old = server.weights().await;
    let clients = updates(old.len(), &(1..=100).collect::<Vec<_>>(), 0.05);
    join_all(clients.iter().map(async |(update, examples)| {
        let (member, secrets) = Member::join(&server).await;
        let (uploaded, upload) = member.mask(&server, secrets, update, *examples).await;
        if *examples > 70 {
            server
                .post("leave", Request::Leave { diverged: false }.encode(&member.ticket))
                .await
                .unwrap();
        } else {
            member.finish(&server, uploaded, &upload).await;
        }
    }))
    .await;
    assert!(error(&old, &server.weights().await, &clients[..70], 0.5) <= 1e-3);
    assert_eq!(server.status().await["history"][0]["dropped"], 30);
}

#[tokio::test]
async fn a_cohort_whose_total_weight_is_zero_keeps_the_old_model() {
    let folder = task_folder("dense.onnx", "[round]\nclients = 3");
    let server = Server::start(&folder);
    let old = server.weights().await;
    let outcomes = server.round(&updates(old.len(), &[5; 3], 1e20)).await;
    assert!(
        matches!(&outcomes[0], Outcome::Aborted { cause } if cause.contains("beyond the encoding's range"))
    );
    let status = server.status().await;
    assert_eq!(json!([status["round"], status["failures"][0]["round"]]), json!([0, 1]));
    assert_eq!(server.weights().await, old);
}

#[tokio::test]
async fn wrong_uploads_change_nothing_and_outcomes_outlive_the_server() {
    let folder = task_folder("dense.onnx", "[round]\nclients = 4\nstep_timeout = \"2s\"");
    let server = Server::start(&folder);
    let old = server.weights().await;
    let clients = updates(old.len(), &[1, 2, 3, 4], 0.05);
    let members = join_all(clients.iter().map(async |(update, examples)| {
        let (member, secrets) = Member::join(&server).await;
        assert_eq!(
            member.send(&server, &Request::Unmask(Vec::new())).await,
            Err("out-of-order".into())
        );
        let (uploaded, upload) = member.mask(&server, secrets, update, *examples).await;
        if *examples == 4 {
            // Its connection breaks in the middle of the upload.
            let body = Request::Upload(&upload).encode(&member.ticket);
            let mut socket =
                TcpStream::connect(server.url.strip_prefix("http://").unwrap()).unwrap();
            let path = format!("/v1/tasks/t/cohorts/{}/upload", member.cohort);
            write!(
                socket,
                "POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {}\r\n\r\n",
                body.len()
            )
            .unwrap();
            socket.write_all(&body[..body.len() / 2]).unwrap();
            drop(socket);
            assert_eq!(
                member.outcome(&server).await,
                Outcome::Committed { version: 1, counted: false }
            );
            assert_eq!(member.send(&server, &Request::Upload(&upload)).await, Err("late".into()));
            return member;
        }
        assert_eq!(
            member.send(&server, &Request::Upload(&upload[16..])).await,
            Err("malformed".into())
        );
        assert_eq!(
            member.send(&server, &Request::Upload(&upload.repeat(2))).await,
            Err("too-large".into())
        );
        assert_eq!(member.send(&server, &Request::Upload(&upload)).await, Ok(Reply::Accepted));
        assert_eq!(
            member.send(&server, &Request::Upload(&vec![0; upload.len()])).await,
            Err("conflict".into())
        );
        let roster = member.poll(&server, Step::Advertise).await;
        member.finish(&server, uploaded, &upload).await;
        assert_eq!(member.send(&server, &Request::Upload(&upload)).await, Ok(Reply::Accepted));
        assert_eq!(member.poll(&server, Step::Advertise).await, roster);
        member
    }))
    .await;
    let (unsealed, _) = Member::join(&server).await;

    drop(server);
    let server = Server::start(&folder);
    assert!(error(&old, &server.weights().await, &clients[..3], 1.0) <= 1e-3);
    assert_eq!(members[0].outcome(&server).await, Outcome::Committed { version: 1, counted: true });
    assert_eq!(
        members[3].outcome(&server).await,
        Outcome::Committed { version: 1, counted: false }
    );
    assert!(matches!(unsealed.outcome(&server).await, Outcome::Aborted { .. }));
}

#[tokio::test]
async fn a_failing_store_delays_the_commit_and_loses_nothing() {
    let folder = task_folder("dense.onnx", "[round]\nclients = 3");
    let server = Server::start(&folder);
    let old = server.weights().await;
    let clients = updates(old.len(), &[1, 2, 3], 0.05);
    let (blobs, aside) = (folder.path().join("covey-data/blobs"), folder.path().join("aside"));
    std::fs::rename(&blobs, &aside).unwrap();
    std::fs::write(&blobs, "not a folder").unwrap();
    let repair = async {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        assert_eq!(server.status().await["round"], 0);
        std::fs::remove_file(&blobs).unwrap();
        std::fs::rename(&aside, &blobs).unwrap();
    };
    let (outcomes, ()) = tokio::join!(server.round(&clients), repair);
    assert_eq!(outcomes, vec![Outcome::Committed { version: 1, counted: true }; 3]);
    assert!(error(&old, &server.weights().await, &clients, 1.0) <= 1e-3);
}
