//! Access to the routes, and requests that are not the protocol's.

use covey_shared::Ticket;
use covey_shared::secagg::Step;
use covey_shared::wire::{Reply, Request};

use crate::support::{ORIGIN, Server, TOKEN, task_folder};

const TICKET: Ticket = Ticket([1; 32]);

#[tokio::test]
async fn admin_routes_need_the_token() {
    let folder = task_folder("dense.onnx", "");
    let server = Server::start(&folder);
    for path in ["admin/tasks/t", "admin/tasks/t/model/onnx", "admin/tasks/t/model/safetensors"] {
        assert_eq!(Server::send(server.get(path)).await, Err("unauthorized".into()));
        assert_eq!(
            Server::send(server.get(path).bearer_auth("wrong")).await,
            Err("unauthorized".into())
        );
        assert!(Server::send(server.get(path).bearer_auth(TOKEN)).await.is_ok());
    }
    assert_eq!(Server::send(server.get("admin/tasks/other")).await, Err("unauthorized".into()));
}

#[tokio::test]
async fn without_a_token_the_server_makes_a_private_one_and_keeps_it() {
    let folder = task_folder("dense.onnx", "");
    let start = || Server::spawn(Server::command(&folder).env("COVEY_ADMIN_TOKEN", ""));
    drop(start());
    let path = folder.path().join("covey-data/admin-token");
    let token = std::fs::read_to_string(&path).unwrap();
    #[cfg(unix)]
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o077, 0);
    let server = start();
    assert!(Server::send(server.get("admin/tasks/t").bearer_auth(token.trim())).await.is_ok());
    assert!(Server::send(server.get("admin/tasks/t").bearer_auth("")).await.is_err());
}

#[tokio::test]
async fn cors_allows_only_the_named_origins_and_no_admin_route() {
    let folder = task_folder("dense.onnx", "");
    let server = Server::start(&folder);
    let allowed = async |path, origin| {
        let response = server.get(path).header("origin", origin).send().await.unwrap();
        response
            .headers()
            .get("access-control-allow-origin")
            .map(|value| value.to_str().unwrap().to_string())
    };
    assert_eq!(allowed("tasks/t/model", ORIGIN).await.as_deref(), Some(ORIGIN));
    assert_eq!(allowed("tasks/other/model", ORIGIN).await.as_deref(), Some(ORIGIN));
    assert_eq!(allowed("tasks/t/model", "https://app.example.com.example.org").await, None);
    assert_eq!(allowed("admin/tasks/t", ORIGIN).await, None);

    let check_in =
        |site| {
            let request = server.http.post(format!("{}/v1/tasks/t/check-in", server.url));
            let request =
                request.header("origin", "https://other.example").header("sec-fetch-site", site);
            Server::send(request.body(
                Request::CheckIn { schema: None, origin: None, reported: None }.encode(&TICKET),
            ))
        };
    assert_eq!(check_in("cross-site").await, Err("forbidden-origin".into()));
    assert_eq!(server.status().await["admitted"], 0);
    assert!(check_in("same-origin").await.is_ok());
}

#[tokio::test]
async fn bad_requests_get_typed_errors_and_change_nothing() {
    let folder = task_folder("dense.onnx", "[data]\nschema = \"v7\"");
    let server = Server::start(&folder);
    let before = server.status().await;
    let check_in =
        |schema| Request::CheckIn { schema, origin: None, reported: None }.encode(&TICKET);
    let poll = Request::Poll(Step::Share).encode(&TICKET);
    let cohort = |route| format!("cohorts/{}/{route}", "0".repeat(32));
    let posts = [
        ("check-in", Vec::new(), "malformed"),
        ("check-in", b"{\"json\": \"is not what clients send here\"}".to_vec(), "malformed"),
        ("check-in", check_in(Some("v7"))[..50].to_vec(), "malformed"),
        ("check-in", vec![0; 270_000], "too-large"),
        ("check-in", vec![0; 20_000_000], "too-large"),
        ("check-in", check_in(None), "schema-mismatch"),
        ("check-in", check_in(Some("v6")), "schema-mismatch"),
        ("advertise", check_in(Some("v7")), "malformed"),
        ("poll", poll.clone(), "malformed"),
        ("cohorts/nonsense/poll", poll.clone(), "malformed"),
        (&cohort("poll"), poll, "unknown-cohort"),
        (&cohort("upload"), Request::Upload(&[0; 16]).encode(&TICKET), "unknown-cohort"),
    ];
    for (path, body, code) in posts {
        assert_eq!(server.post(path, body).await, Err(code.into()), "{path}");
    }
    let gets = [
        ("tasks/other/model", "unknown-task"),
        ("tasks/%FF/model", "malformed"),
        ("tasks/t/model?version=1", "unknown-version"),
        ("tasks/t/model?version=-1", "malformed"),
        ("tasks/t/blobs/..%2Fadmin-token", "not-found"),
        (&format!("tasks/t/blobs/{}", "0".repeat(64)), "not-found"),
        ("tasks/t/check-in", "not-found"),
        ("nothing", "not-found"),
    ];
    for (path, code) in gets {
        assert_eq!(Server::send(server.get(path)).await, Err(code.into()), "{path}");
    }
    assert_eq!(server.status().await, before);

    let plan = server.post("check-in", check_in(Some("v7"))).await;
    assert!(matches!(plan, Ok(Reply::Plan(_))));
    assert_eq!(server.post("check-in", check_in(Some("v7"))).await, plan);
    assert_eq!(server.status().await["admitted"], 1);
}
