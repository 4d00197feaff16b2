"""What a call to `train` shares with the rest of the program: threads, signals and the terminal."""

import ctypes
import signal
import subprocess
import sys
import threading

import covey
import pytest
from federation import (
    PATIENCE,
    THREE,
    assert_moved,
    latest,
    moves,
    others,
    shown,
    start,
    train,
    write_task,
)

CHILD = """
import sys, time, covey

def fit(model, plan):
    if phase == "fit":
        print("now", flush=True)
        time.sleep(600)
    return 1

def hear(progress):
    if progress.phase == phase:
        print("now", flush=True)

client = covey.connect(sys.argv[1])
for phase in sys.stdin:
    phase = phase.strip()
    try:
        print(client.train("t", {}, fit, progress=hear).reason, flush=True)
    except KeyboardInterrupt:
        print("stopped", "torch" in sys.modules, flush=True)
"""


def test_ctrl_c_stops_a_call_and_leaves_the_client_usable(serve, tmp_path):
    server = serve(write_task(tmp_path))
    # A shell's background job ignores SIGINT, and its children would too.
    prelude = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command = [sys.executable, "-c", prelude + CHILD, server.url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as child:

        def line():
            return start(child.stdout.readline).result(PATIENCE).strip()

        try:
            for phase in ("fit", "waiting"):
                print(phase, file=child.stdin, flush=True)
                assert line() == "now"
                child.send_signal(signal.SIGINT)
                while (answer := line()) == "now":
                    pass
                assert answer == "stopped False"
            # A place that it had not given up would be sealed into this cohort, and fail it.
            with others(server):
                print("none", file=child.stdin, flush=True)
                assert line() == "done"
        finally:
            child.kill()
    assert shown(server)["round"] == 1 and not shown(server)["failures"]


def test_a_cohort_goes_on_without_a_member_that_is_interrupted(serve, tmp_path):
    server = serve(write_task(tmp_path, '[round]\nclients = 5\nstep_timeout = "3s"\n'))

    def interrupt(progress):
        if progress.phase == "sharing":
            raise KeyboardInterrupt

    rest = [start(train, server, {}, moves(0.1)) for _ in range(4)]
    with pytest.raises(KeyboardInterrupt):
        train(server, {}, moves(0.1), progress=interrupt)
    assert [call.result(PATIENCE).rounds for call in rest] == [1] * 4
    assert_moved(latest(server), 0.1)


def test_other_threads_run_while_a_call_waits_and_can_stop_it(serve, tmp_path):
    client = covey.connect(serve(write_task(tmp_path)).url)
    waiting, stop, threads = threading.Event(), threading.Event(), set()

    def note(progress):
        threads.add(threading.current_thread())
        if progress.phase == "waiting":
            waiting.set()

    def fit(model, plan):
        threads.add(threading.current_thread())
        return client.status("t")["round"] + 1

    def call():
        threads.add(threading.current_thread())
        return train(client, {}, fit, progress=note, stop=stop)

    running = start(call)
    assert waiting.wait(PATIENCE)
    with pytest.raises(covey.CoveyError, check=lambda error: error.code == "busy"):
        train(client, {}, fit)
    stop.set()
    assert running.exception(PATIENCE).code == "aborted"
    assert len(threads) == 1
    assert train(client, {}, moves(0), max_wait=0.2).reason == "max-wait"


def test_a_client_keeps_its_place_through_a_fit_that_holds_the_gil(serve, tmp_path):
    server, phases = serve(write_task(tmp_path, f'{THREE}step_timeout = "2s"\n')), []

    def fit(model, plan):
        # Unlike `time.sleep`, this call does not release the GIL.
        ctypes.PyDLL(None).sleep(3)
        return 1

    with others(server):
        train(server, {}, fit, progress=lambda progress: phases.append(progress.phase))
    assert phases.count("training") == 1
    assert not any(shown(server)["last"]["dropped_by_step"].values())


def test_a_client_works_after_a_fork(serve, tmp_path):
    program = """if True:
        import os, sys, covey
        client = covey.connect(sys.argv[1])
        client.load("t", {})
        if os.fork() == 0:
            os._exit(client.load("t", {}) + 7)
        print(os.waitstatus_to_exitcode(os.wait()[1]), client.load("t", {}))"""
    command = [sys.executable, "-c", program, serve(write_task(tmp_path)).url]
    assert subprocess.check_output(command, text=True, timeout=PATIENCE) == "7 0\n"


def test_progress_is_a_bar_unless_it_is_switched_off_or_replaced(
    serve, tmp_path, capsys
):
    server, events = serve(write_task(tmp_path)), []
    with others(server):
        covey.connect(server.url).train("t", {}, moves(0), rounds=2, max_wait=PATIENCE)
        output = capsys.readouterr()
        assert (
            not output.out
            and "2/2" in output.err
            and "committed, version 2" in output.err
        )
        train(server, {}, moves(0), progress=events.append)
    assert capsys.readouterr() == ("", "")
    phases = [
        phase
        for phase in dict.fromkeys(each.phase for each in events)
        if phase != "waiting"
    ]
    assert phases == [
        "queued",
        "downloading",
        "training",
        "sharing",
        "uploading",
        "unmasking",
        "committed",
    ]
    assert events[-1] == covey.Progress("committed", version=3, rounds=1)
