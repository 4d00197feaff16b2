"""What `covey.Admin` asks, and what it makes of answers that a real server seldom gives."""

import json
import re
import signal
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import covey
import pytest
from covey import _follow
from covey._command import COMMAND

STARTER = Path(__file__).parents[2] / "aggregator/starter"


@pytest.fixture
def answering():
    """`answering(answer)` is an Admin whose server replies with `answer(method, path, query)`."""
    servers = []

    def start(answer):
        class Handler(BaseHTTPRequestHandler):
            def reply(self):
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                url = urlsplit(self.path)
                status, body = answer(
                    self.command, url.path, dict(parse_qsl(url.query))
                )
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

            do_GET = do_POST = do_PATCH = do_DELETE = reply

        servers.append(HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=[0.01]).start()
        return covey.Admin(f"http://127.0.0.1:{servers[-1].server_port}", "token")

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_every_route_and_parameter_of_the_api_has_a_method(answering, tmp_path):
    requests = []

    def refuse(*request):
        requests.append(request)
        return 400, {"code": "from-a-later-release", "message": "no"}

    admin, rows = answering(refuse), tmp_path / "rows.txt"
    rows.write_text("1:2\n")
    chosen = {"version": 1, "round": 1, "run": 1}
    calls = {
        "tasks": ([], {}),
        "create": ([STARTER], {}),
        "update": (["t", STARTER], {"allow_weaker_privacy": True}),
        "restart": (["t"], {"allow_weaker_privacy": True}),
        **dict.fromkeys(
            ["pause", "resume", "delete", "show", "verify", "follow"], (["t"], {})
        ),
        **dict.fromkeys(["records", "results"], (["t"], {"run": 1, "after": 1})),
        "evaluations": (["t"], {"after": 1}),
        "versions": (["t"], {"run": 1}),
        **dict.fromkeys(["pull", "metrics", "publish", "tables"], (["t"], chosen)),
        "push": (["t", STARTER / "model.onnx"], {"if_version": 1}),
        "unpublish": (["t"], {"schema": "v1"}),
        "import_rows": (["t", "items", rows], {"format": "text", "encoding": "utf-8"}),
        "export_rows": (["t", "items", rows], chosen),
        "get_rows": (["t", "items", [1]], chosen),
        **dict.fromkeys(["nodes", "openapi"], ([], {})),
    }
    for name, (args, keywords) in calls.items():
        with pytest.raises(covey.CoveyError) as raised:
            getattr(admin, name)(*args, **keywords)
        assert raised.value.code == "from-a-later-release", name

    description = json.loads(subprocess.check_output([*COMMAND, "openapi"]))
    reached = 0
    for path, operations in description["paths"].items():
        pattern = re.sub(r"\{\w+\}", "[^/]+", path)
        for method, operation in operations.items():
            sent = [
                q
                for m, p, q in requests
                if m == method.upper() and re.fullmatch(pattern, p)
            ]
            assert sent, f"no method of Admin calls {method} {path}"
            reached += len(sent)
            taken = {
                p["name"] for p in operation.get("parameters", []) if p["in"] == "query"
            }
            # Admin turns the pages itself.
            paging = (
                {"limit", "run", "after"}
                if operation["operationId"] == "show_task"
                else {"limit"}
            )
            assert set().union(*sent) - paging == taken - paging, f"{method} {path}"
    assert reached == len(calls)


def version(number):
    state = {"origin": "push", "time": "", "retained": True, "published": False}
    return {"version": number, "run": 1, "round": 0, **state}


def test_a_list_has_all_of_its_pages(answering):
    def two_at_a_time(method, path, query):
        first = int(query["after"]) + 1
        return 200, {
            "versions": [version(number) for number in range(5)][first : first + 2]
        }

    assert answering(two_at_a_time).versions("t") == [
        version(number) for number in range(5)
    ]


@pytest.mark.parametrize(
    "answer, code",
    [
        ((200, {"versions": [version(0)]}), "protocol"),
        ((200, "<html>"), "protocol"),
        ((404, "<html>"), "protocol"),
        ((502, "<html>"), "network"),
    ],
)
def test_another_programs_answer_is_an_error(answering, answer, code):
    with pytest.raises(covey.CoveyError) as raised:
        answering(lambda *request: answer).versions("t")
    assert raised.value.code == code


def test_a_waiting_call_lets_threads_run_and_stops_on_ctrl_c():
    def interrupt(listener):
        connections.append(listener.accept()[0])
        signal.raise_signal(signal.SIGINT)

    connections, before = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        admin = covey.Admin(f"http://127.0.0.1:{listener.getsockname()[1]}", "token")
        thread = threading.Thread(target=interrupt, args=[listener])
        thread.start()
        with pytest.raises(KeyboardInterrupt):
            admin.tasks()
    signal.signal(signal.SIGINT, before)
    thread.join()
    connections[0].close()


class Scripted:
    """In place of the native client. Each step is an error, or the test losses of a run's rounds."""

    def __init__(self, *steps):
        self.steps = iter(steps)

    def status(self, task, rounds, state="running", history=()):
        task = {
            "name": task,
            "created": "",
            "run": 1,
            "task": {"test": {"data": "test.csv"}},
        }
        return json.dumps(task | {"state": state, "history": history})

    def status_after(self, task, run, after):
        step = next(self.steps)
        if isinstance(step, str):
            raise covey.CoveyError("a fault", step)
        scores = [{} if loss is None else {"test_loss": loss} for loss in step]
        history = [{"version": at + 1, **score} for at, score in enumerate(scores)]
        return self.status(task, 1, "ended", history[after:])


def losses(*steps):
    return [
        each.get("test_loss") for each in _follow.follow(Scripted(*steps), "t", 0, None)
    ]


def test_following_waits_for_scores_and_outlasts_an_outage(monkeypatch):
    monkeypatch.setattr(_follow, "POLL", 0)
    # The second version cannot be scored, which shows once the third has been.
    steps = [[None], "network", [0.5, None, None], "unavailable", [0.5, None, None]]
    assert losses(*steps, [0.5, None, 0.25], [0.5, None, 0.25]) == [0.5, None, 0.25]
    with pytest.raises(
        covey.CoveyError, check=lambda error: error.code == "unknown-task"
    ):
        losses([0.5], "unknown-task")


def test_following_waits_for_neither_for_ever(monkeypatch):
    monkeypatch.setattr(_follow, "SCORE_PATIENCE", -1)
    monkeypatch.setattr(_follow, "OUTAGE_PATIENCE", -1)
    assert losses([None], [None]) == [None]
    with pytest.raises(covey.CoveyError, check=lambda error: error.code == "network"):
        losses("network")
