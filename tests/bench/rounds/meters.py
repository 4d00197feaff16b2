"""Counts the CPU time of a tree of processes, and the bytes that pass to a port.

Both meters run in the benchmark's own process, whose time is left out.
"""

import contextlib
import ctypes
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

HOST = "127.0.0.1"
PATIENCE = 3600
PR_SET_CHILD_SUBREAPER = 36


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _children() -> list[int]:
    text = Path(f"/proc/self/task/{os.getpid()}/children").read_text()
    return [int(word) for word in text.split()]


class Processes:
    """Once its block has ended, `seconds` has their time and that of all they started."""

    def __init__(self, log: Path) -> None:
        self.log = log
        self.started: list[subprocess.Popen[bytes]] = []
        self.seconds = 0.0

    def __enter__(self) -> Self:
        # Flower's processes outlive their parents. Linux then hands them to this one.
        if ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
            raise OSError("Linux refused to make this process a subreaper")
        self.before = children_seconds()
        return self

    def start(
        self, command: list[object], environment: dict[str, str]
    ) -> subprocess.Popen[bytes]:
        with self.log.open("ab") as log:
            process = subprocess.Popen(
                list(map(str, command)),
                env=os.environ | environment,
                stdout=log,
                stderr=log,
            )
        self.started.append(process)
        return process

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Fails as soon as one of the processes has."""
        for _ in range(10 * PATIENCE):
            is_met = condition()
            if any(process.poll() for process in self.started):
                break
            if is_met:
                return
            time.sleep(0.1)
        raise RuntimeError("the job did not finish")

    def __exit__(self, failure: object, *_: object) -> None:
        if failure and self.log.exists():
            print(self.log.read_text()[-10_000:], file=sys.stderr)
        for process in reversed(self.started):
            process.terminate()
            process.wait()
        # After a failure, a process that Flower left to this one may wait for ever.
        for orphan in _children() if failure else []:
            os.kill(orphan, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        self.seconds = children_seconds() - self.before


class Proxy:
    """Passes connections from its own `port` to the server's, and counts their bytes."""

    def __init__(self, server_port: int) -> None:
        self.server_port = server_port
        self.listener = socket.create_server((HOST, 0))
        self.port = self.listener.getsockname()[1]
        self.bytes = {"up": 0, "down": 0}
        self.lock = threading.Lock()
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self) -> None:
        while True:
            client, _ = self.listener.accept()
            threading.Thread(target=self.connect, args=[client], daemon=True).start()

    def connect(self, client: socket.socket) -> None:
        with client, socket.socket() as server:
            # A client may still be asking while its server shuts down.
            if server.connect_ex((HOST, self.server_port)) != 0:
                return
            up = threading.Thread(target=self.carry, args=[client, server, "up"])
            up.start()
            self.carry(server, client, "down")
            up.join()

    def carry(self, source: socket.socket, target: socket.socket, way: str) -> None:
        buffer = memoryview(bytearray(1 << 20))
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while count := source.recv_into(buffer):
                with self.lock:
                    self.bytes[way] += count
                target.sendall(buffer[:count])
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)
