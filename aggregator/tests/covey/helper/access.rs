//! Who may call a helper, with what, and how much.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use covey_helper::{Credentials, HelperError};
use covey_shared::batch::{HelperKey, Part, Terms};
use covey_shared::vector::{Layout, Width};
use reqwest::{Certificate, Method};
use serde_json::{Value, json};

use super::support::*;
use crate::support::{covey, task_folder};

#[tokio::test]
async fn it_prints_its_address_and_key_and_keeps_its_folder_to_itself() {
    let site = Site::sqlite().await;
    let mut child = site.command(&[]).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let lines = Vec::from_iter(lines.take(2).map(Result::unwrap));
    let url = lines[0].strip_prefix("listening on ").unwrap().to_string();
    let key: HelperKey = lines[1].strip_prefix("key ").unwrap().parse().unwrap();
    let running = Running { child, url, key, metrics: String::new() };
    assert_fails(site.run(&[]), "another `covey` is using it");
    for (path, status) in [("healthz", 200), ("readyz", 200), ("metrics", 401)] {
        let reply = http().get(format!("{}/{path}", running.url)).send().await.unwrap();
        assert_eq!(reply.status(), status, "{path}");
    }
    drop(running);
    assert_eq!(site.start(&[]).key, key);
}

#[tokio::test]
async fn it_does_not_start_with_settings_that_make_no_sense() {
    let site = Site::sqlite().await;
    assert_fails(
        outcome(site.command(&[]).env("COVEY_HELPER_TOKEN", " ")),
        "set COVEY_HELPER_TOKEN",
    );
    let mut behind_proxy = site.command(&["--trusted-proxy", "127.0.0.1"]);
    assert_fails(outcome(behind_proxy.env("COVEY_HELPER_TOKEN", "short")), "could be guessed");
    assert_fails(site.run(&["--max-reports", "99"]), "--min-reports is above --max-reports");
    assert_fails(site.run(&["--min-reports", "0"]), "--min-reports");
    assert_fails(site.run(&["--max-epsilon", "NaN"]), "--max-epsilon must be");
    for (file, cause) in [
        ("[a]\ntoken = hush", "line 2"),
        ("a = 'hush'", "line 1"),
        ("[a]\ntoken = 5", "`token` must be a string"),
        ("[a]\ntoken = 'hush'\nmax_batch = 1", "unknown field `max_batch`"),
        ("[a]\ntoken = 'hush'\n[b]\ntoken = ['hush']", "listed twice"),
        ("[a]\ntoken = ''", "not empty"),
        ("['a b']\ntoken = 'hush'", "a name has"),
        ("[default]\ntoken = 'hush'", "COVEY_HELPER_TOKEN has that name"),
        ("[a]\ntoken = 'hush'\norigins = ['example.com']", "is not an origin"),
    ] {
        std::fs::write(site.path("served.toml"), file).unwrap();
        let error = site.run(&["--aggregators", "served.toml"]).unwrap_err();
        assert!(error.contains(cause) && !error.contains("hush"), "{error}");
    }
    assert!(!site.path("helper-data").exists());
}

#[tokio::test]
async fn each_aggregator_has_its_own_batches_origins_and_quotas() {
    let site = Site::sqlite().await;
    let file = "[a]\ntoken = ['old hush', 'new hush']\norigins = ['https://Covey.example.com/']\n\
                max_batches = 2\n[b]\ntoken = 'other hush'\nmax_storage = 1\n\
                [c]\ntoken = 'slow hush'\nmax_request_rate = 1";
    std::fs::write(site.path("served.toml"), file).unwrap();
    let running = site.start(&["--aggregators", "served.toml"]);
    let with = async |token| site.handle_at(&running.url, running.key, with_token(token)).await;
    let (old, a, b) = (with("old hush").await, with("new hush").await, with("other hush").await);
    let (slow, stranger) = (with("slow hush").await, with("wrong hush").await);

    let first = terms(&a);
    let signed = old.open(&first).await.unwrap();
    let all = reports(&signed, 3);
    assert_away(stranger.open(&first).await, "does not know this token");
    assert_away(release(&stranger, &first, &all).await, "does not know this token");
    assert_refused(b.verify(&first, &parts(&all)).await, "no such batch");
    assert_refused(release(&b, &first, &all).await, "no such batch");
    assert_ne!(b.open(&first).await.unwrap().key, signed.key);
    assert_refused(release(&b, &first, &all).await, "does not open");
    b.discard(&first).await.unwrap();
    assert_eq!(release(&a, &first, &all).await.unwrap(), [6, 6, 6, 6, 6, 3]);
    assert_refused(release(&b, &first, &all).await, "no such batch");

    let elsewhere = Terms { origin: "https://other.example.com".into(), ..terms(&a) };
    assert_refused(a.open(&elsewhere).await, "for the origin https://other.example.com");
    a.check(&elsewhere).await.unwrap();
    a.open(&terms(&a)).await.unwrap();
    assert_away(a.open(&terms(&a)).await, "may have 2 batches");
    b.open(&elsewhere).await.unwrap();
    a.discard(&first).await.unwrap();
    a.open(&terms(&a)).await.unwrap();

    let layout = Layout { width: Width::Bits32, values: 150_000, totals: 0 };
    b.open(&Terms { layout, ..terms(&b) }).await.unwrap();
    assert_away(b.open(&Terms { layout, ..terms(&b) }).await, "1 MiB in all");

    let burst = futures_util::future::join_all((0..20).map(|_| slow.check(&first))).await;
    let refused = burst.into_iter().find(Result::is_err).unwrap();
    assert_away(refused, "1 requests a second");
    b.check(&first).await.unwrap();

    std::fs::write(site.path("next.toml"), "[a]\ntoken = 'new hush'").unwrap();
    std::fs::rename(site.path("next.toml"), site.path("served.toml")).unwrap();
    until("the old token is refused", async || old.check(&first).await.is_err()).await;
    a.check(&first).await.unwrap();
    site.handle(&running).await.check(&first).await.unwrap();
    assert!(!site.log().contains("hush") && !site.log().contains(TOKEN));
}

#[tokio::test]
async fn terms_must_meet_the_floors() {
    let site = Site::sqlite().await;
    let floors = "--max-reports 200 --max-values 6 --max-expiry 1day --max-epsilon 8";
    let running = site.start(&Vec::from_iter(floors.split(' ')));
    let helper = site.handle(&running).await;
    // By ρ + 2√(ρ ln(1/δ)), a cost of 1/2 is within 5.8. One of 2 is over 10 by any accounting.
    let good = noised_terms(&helper);
    helper.open(&good).await.unwrap();
    let (layout, stranger) = (good.layout, embedded(&site.store).await.key());
    for (terms, cause) in [
        (Terms { min_reports: 2, ..good.clone() }, "--min-reports"),
        (Terms { max_reports: 201, ..good.clone() }, "--max-reports"),
        (Terms { max_reports: 2, ..good.clone() }, "min_reports <= max_reports"),
        (Terms { layout: Layout { totals: 2, ..layout }, ..good.clone() }, "--max-values"),
        (Terms { layout: Layout { values: usize::MAX, ..layout }, ..good.clone() }, "lanes"),
        (Terms { expiry: now() + 2 * 86_400, ..good.clone() }, "--max-expiry"),
        (Terms { expiry: u64::MAX, ..good.clone() }, "--max-expiry"),
        (Terms { expiry: now() - 10, ..good.clone() }, "have expired"),
        (Terms { sigma: 0, ..good.clone() }, "no exact sum"),
        (Terms { sigma: good.sigma / 2, ..good.clone() }, "an epsilon of up to 8"),
        (Terms { sigma: u64::MAX, ..good.clone() }, "noise is over"),
        (Terms { protocol: 0, ..good.clone() }, "unknown version"),
        (Terms { helper: stranger, ..good.clone() }, "does not sign with the key"),
    ] {
        assert_refused(helper.check(&terms).await, cause);
        assert_refused(helper.open(&terms).await, cause);
    }
    assert_eq!(running.metric(r#"covey_helper_held_batches{aggregator="default"}"#).await, 1.0);
}

#[tokio::test]
async fn bad_requests_are_refused_and_cost_the_batch_nothing() {
    let site = Site::sqlite().await;
    let running = site.start(&[]);
    let helper = site.handle(&running).await;
    let terms = terms(&helper);
    let all = reports(&helper.open(&terms).await.unwrap(), 3);
    let [verify, release_path] =
        ["verify", "release"].map(|step| format!("batches/{}/{step}", terms.digest()));
    let mut odd_width = json!(terms);
    odd_width["layout"]["bits"] = 33.into();
    for (method, path, body, code) in [
        (Method::POST, "batches", b"{".to_vec(), "malformed"),
        (Method::POST, "batches", odd_width.to_string().into(), "malformed"),
        (Method::POST, "batches", vec![b' '; 8193], "too-large"),
        (Method::POST, "batches/00/verify", vec![], "malformed"),
        (Method::DELETE, "batches/%ff", vec![], "malformed"),
        (Method::POST, &verify, vec![0; Part::LEN + 1], "malformed"),
        (Method::POST, &verify, vec![0; Part::LEN * 10_001], "too-large"),
        (Method::POST, &release_path, vec![], "conflict"),
        (Method::POST, &release_path, (0..3).flat_map(|i| [i; Part::LEN]).collect(), "conflict"),
        (Method::POST, &release_path, vec![0; Part::LEN * 201], "too-large"),
        (Method::GET, "batches", vec![], "not-found"),
        (Method::GET, "tasks/t/model", vec![], "not-found"),
    ] {
        let request = http().request(method, format!("{}/v1/{path}", running.url));
        let reply: Value =
            request.bearer_auth(TOKEN).body(body).send().await.unwrap().json().await.unwrap();
        assert_eq!(reply["code"], code, "{path}: {reply}");
    }
    // The handle sends a long list in several requests.
    let junk = Part::from_bytes(&[0; Part::LEN]).unwrap();
    let opened = helper.verify(&terms, &[vec![junk; 10_000], parts(&all)].concat()).await.unwrap();
    assert!(opened == [vec![false; 10_000], vec![true; 3]].concat());
    assert_eq!(release(&helper, &terms, &all).await.unwrap(), [6, 6, 6, 6, 6, 3]);
}

#[tokio::test]
async fn over_tls_only_a_trusted_authority_will_do() {
    let site = Site::sqlite().await;
    let certify = |name: &str| {
        let request = format!(
            "req -x509 -nodes -days 1 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN={name} \
             -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1 \
             -out {name}.pem -keyout {name}-key.pem"
        );
        outcome(Command::new("openssl").args(request.split(' ')).current_dir(site.path(".")))
            .unwrap();
        let pem = std::fs::read(site.path(&format!("{name}.pem"))).unwrap();
        let authorities = Some(Certificate::from_pem_bundle(&pem).unwrap());
        Credentials { authorities, ..with_token(TOKEN) }
    };
    let (right, wrong) = (certify("right"), certify("wrong"));
    let running = site.start(&["--tls-cert", "right.pem", "--tls-key", "right-key.pem"]);
    let Running { url, key, .. } = &running;
    let helper = site.handle_at(url, *key, right).await;
    let terms = terms(&helper);
    let all = reports(&helper.open(&terms).await.unwrap(), 3);
    assert_away(site.handle_at(url, *key, wrong).await.open(&terms).await, "--ca-cert");
    let plain = site.handle_at(&url.replace("https", "http"), *key, with_token(TOKEN)).await;
    assert_away(release(&plain, &terms, &all).await, "speaks HTTPS");
    assert_eq!(release(&helper, &terms, &all).await.unwrap(), [6, 6, 6, 6, 6, 3]);
}

#[tokio::test]
async fn an_aggregator_shows_each_helper_only_its_own_token() {
    let list = with_token("https://a.example/=first== http://127.0.0.1:1=second");
    let header = |url| list.header(url).map(|header| header.to_str().unwrap().to_string());
    assert_eq!(header("https://a.example").unwrap(), "Bearer first==");
    assert_eq!(header("http://127.0.0.1:1/").unwrap(), "Bearer second");
    assert!(matches!(header("https://a.example.org"), Err(HelperError::Away(_))));

    let site = Site::sqlite().await;
    let running = site.start(&[]);
    let task = format!("[helper]\nurl = '{}'\nkey = '{}'", running.url, running.key);
    let folder = task_folder("adam.onnx", &task);
    let mut serve = covey(folder.path(), &["serve", "task.toml", "--listen", "127.0.0.1:0"]);
    assert_fails(outcome(serve.env_remove("COVEY_HELPER_TOKEN")), "set COVEY_HELPER_TOKEN");
}
