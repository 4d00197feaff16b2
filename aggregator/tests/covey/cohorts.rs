//! Rounds of several cohorts, compression, and `covey bench`, over HTTP.

use covey_shared::secagg::Step;
use covey_shared::wire::{Outcome, Reply, Request};
use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::rounds::{error, updates};
use crate::support::{Member, Server, covey, task_folder};

const COUNTED: Outcome = Outcome::Committed { version: 1, counted: true };

/// Takes one cohort through Unmask, and does not wait for its round.
async fn sum(server: &Server, clients: &[(Vec<f32>, u64)], corrupt: bool) -> Vec<Member> {
    join_all(clients.iter().map(async |(update, examples)| {
        let (member, secrets) = Member::join(server).await;
        let (uploaded, mut upload) = member.mask(server, secrets, update, *examples).await;
        *upload.last_mut().unwrap() ^= u8::from(corrupt && *examples == clients[0].1);
        member.send(server, &Request::Upload(&upload)).await.unwrap();
        let Reply::Dropouts(dropped) = member.poll(server, Step::Upload).await else { panic!() };
        member.send(server, &Request::Unmask(uploaded.unmask(&dropped).unwrap())).await.unwrap();
        member
    }))
    .await
}

#[tokio::test]
async fn cohorts_side_by_side_give_the_mean_of_all() {
    let folder = task_folder("dense.onnx", "[round]\nclients = 31\ncohort_size = 5");
    let server = Server::start(&folder);
    let old = server.weights().await;
    let clients = updates(old.len(), &(1..=31).collect::<Vec<_>>(), 0.05);
    assert_eq!(server.round(&clients).await, vec![COUNTED; 31]);
    assert!(error(&old, &server.weights().await, &clients, 1.0) <= 1e-3);
    let record = &server.status().await["history"][0];
    assert_eq!(
        json!([record["cohorts"], record["clients"], record["examples"]]),
        json!([7, 31, 496])
    );
}

#[tokio::test]
async fn a_sum_outlives_a_restart_and_a_failed_cohort_costs_only_itself() {
    let folder =
        task_folder("dense.onnx", "[round]\nclients = 12\ncohort_size = 3\nstep_timeout = \"4s\"");
    let server = Server::start(&folder);
    let old = server.weights().await;
    let clients = updates(old.len(), &(1..=12).collect::<Vec<_>>(), 0.05);
    let first = sum(&server, &clients[..3], false).await;
    // Cohorts are unmasked in turn, so once this one has failed, the first is stored.
    let failed = sum(&server, &updates(old.len(), &[7, 8, 9], 1.0), true).await;
    assert!(matches!(failed[1].outcome(&server).await, Outcome::Aborted { .. }));

    drop(server);
    let server = Server::start(&folder);
    let waiting = first[0].send(&server, &Request::Poll(Step::Unmask)).await;
    assert_eq!(waiting, Ok(Reply::Pending { joined: 3, needed: 3 }));
    assert_eq!(server.round(&clients[3..]).await, vec![COUNTED; 9]);
    assert_eq!(first[0].outcome(&server).await, COUNTED);
    assert!(matches!(failed[1].outcome(&server).await, Outcome::Aborted { .. }));
    assert!(error(&old, &server.weights().await, &clients, 1.0) <= 1e-3);

    let task = std::fs::read_dir(folder.path().join("covey-data/blobs")).unwrap().next();
    let sums = std::fs::read_dir(task.unwrap().unwrap().path().join("sums"));
    assert_eq!(sums.map_or(0, Iterator::count), 0, "the cohorts' sums are deleted");
}

#[tokio::test]
async fn a_narrow_ring_is_packed_on_the_wire_and_recovers_from_an_overflow() {
    let folder = task_folder(
        "dense.onnx",
        "[round]\nclients = 20\n[compression]\nbits = 11\ndownload_bits = 8",
    );
    let server = Server::start(&folder);
    for round in 0..3 {
        let old = server.weights().await;
        let clients = updates(old.len(), &[100 + round; 20], 0.05);
        server.round(&clients).await;
        assert!(error(&old, &server.weights().await, &clients, 1.0) <= 0.04);
    }
    let old = server.weights().await;
    let huge = vec![updates(old.len(), &[100], 0.3).remove(0); 20];
    assert!(
        matches!(&server.round(&huge).await[0], Outcome::Aborted { cause } if cause.contains("did not fit"))
    );
    assert_eq!(server.weights().await, old);
    server.round(&huge).await;
    assert!(error(&old, &server.weights().await, &huge, 1.0) <= 1e-3);

    let history = server.status().await["history"].take();
    assert_eq!(json!([0, 1, 2, 3].map(|round| &history[round]["bits"])), json!([64, 11, 11, 64]));
    assert_eq!(history[1]["upload_bytes"], (old.len() * 11).div_ceil(8) + 8 * 40);
}

fn bench(options: &str) -> Result<Value, String> {
    let args: Vec<&str> = ["bench", "--json"].into_iter().chain(options.split(' ')).collect();
    let output = covey(&std::env::temp_dir(), &args).output().unwrap();
    serde_json::from_slice(&output.stdout).map_err(|_| String::from_utf8(output.stderr).unwrap())
}

#[test]
fn bench_is_exact_and_counts_its_keystream() {
    // On the complete graph: a self mask for each of 9 survivors, and their pair masks with the one that left.
    let one = bench("--clients 10 --length 1000 --dropout 0.1").unwrap();
    assert_eq!(
        json!([one["exact"], one["neighbours"], one["keystream_bytes"]]),
        json!([true, 9, 18 * (4 * 1000 + 8 * 38)])
    );
    let split =
        bench("--clients 301 --length 7 --dropout 0.1 --cohort-size 101 --threads 1").unwrap();
    assert_eq!(
        json!([split["exact"], split["cohorts"], split["survivors"]]),
        json!([true, 3, 271])
    );
    assert!(bench("--clients 2").unwrap_err().contains("at least 3"));
    assert!(bench("--dropout 1").unwrap_err().contains("--dropout"));
}

#[test]
fn bench_sums_a_batch_exactly_or_with_the_noise_of_its_terms() {
    let exact = bench("--helper --clients 20 --length 1000").unwrap();
    assert_eq!(json!([exact["exact"], exact["counted"], exact["rejected"]]), json!([true, 20, 0]));
    assert_eq!(exact["keystream_bytes"], 20 * exact["upload_bytes"].as_u64().unwrap());
    let noised = bench("--helper --noise --clients 20 --length 4000").unwrap();
    // The ratio has a standard deviation of 1 ⁄ √8000, so this allows it 8.9 of those.
    assert!((noised["noise_ratio"].as_f64().unwrap() - 1.0).abs() < 0.1, "{noised}");
    assert!(bench("--helper --dropout 0.1").unwrap_err().contains("--dropout"));
}

#[tokio::test]
async fn a_cohort_that_overflows_is_not_hidden_by_one_that_fits() {
    let folder = task_folder(
        "dense.onnx",
        "[round]\nclients = 20\ncohort_size = 10\n[compression]\nbits = 8",
    );
    let server = Server::start(&folder);
    let length = server.weights().await.len();
    let small = updates(length, &[10; 10], 0.05);
    // Still within the bound on outliers. Beyond it they would give up weight, and their sum might fit.
    let large = vec![updates(length, &[10], 0.3).remove(0); 10];
    server.round(&[&small[..], &small].concat()).await;
    for _ in 0..2 {
        let fitting = sum(&server, &small, false).await;
        server.round(&large).await;
        fitting[0].outcome(&server).await;
    }
    let history = server.status().await["history"].take();
    assert_eq!(json!([history[1]["clients"], history[2]["clients"]]), json!([10, 20]));
}

#[tokio::test]
async fn new_settings_wait_for_a_round_that_has_a_stored_sum() {
    let folder = task_folder("dense.onnx", "[round]\nclients = 9\ncohort_size = 3");
    let server = Server::start(&folder);
    let clients = updates(server.weights().await.len(), &[5; 6], 0.05);
    let stored = sum(&server, &clients[..3], false).await;
    // Cohorts are unmasked in turn, so once this one has failed, the first is stored.
    sum(&server, &clients[..3], true).await[0].outcome(&server).await;

    drop(server);
    let changed = task_folder("dense.onnx", "[round]\nclients = 4");
    std::fs::copy(changed.path().join("task.toml"), folder.path().join("task.toml")).unwrap();
    let server = Server::start(&folder);
    assert_eq!(server.round(&clients).await, vec![COUNTED; 6]);
    assert_eq!(stored[0].outcome(&server).await, COUNTED);
    let next = Outcome::Committed { version: 2, counted: true };
    assert_eq!(server.round(&clients[..4]).await, vec![next; 4]);
}
