"""Runs the Flower app with none of Flower's deployment: the least that it can cost.

A SuperNode starts a new interpreter for each message, and copies and hashes the message
on its way there. Here each client is one process, and messages are pickled straight into
a loopback socket.

Usage: flower_direct.py server|client PORT
"""

import pickle
import socket
import sys
from collections.abc import Iterable
from typing import BinaryIO, cast

from flower_app import client, job, server
from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

HOST = "127.0.0.1"
RUN = 1


def as_stream(connection: socket.socket) -> BinaryIO:
    return cast(BinaryIO, connection.makefile("rwb"))


def send(stream: BinaryIO, message: Message | None) -> None:
    pickle.dump(message, stream, pickle.HIGHEST_PROTOCOL)
    stream.flush()


class Sockets:
    """As much of a `Grid` as the workflow uses."""

    run = Run.create_empty(RUN)

    def __init__(self, port: int) -> None:
        self.nodes: dict[int, BinaryIO] = {}
        with socket.create_server((HOST, port)) as listener:
            job.path("listening").touch()
            for node in range(100, 100 + job.clients):
                self.nodes[node] = as_stream(listener.accept()[0])

    def get_node_ids(self) -> list[int]:
        return list(self.nodes)

    def send_and_receive(
        self, messages: Iterable[Message], timeout: float | None = None
    ) -> list[Message]:
        asked = []
        for message in messages:
            asked.append(self.nodes[message.metadata.dst_node_id])
            send(asked[-1], message)
        return [pickle.load(stream) for stream in asked]


def main(role: str, port: int) -> None:
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, RUN, 1
    context = Context(RUN, 1, node_config={}, state=RecordDict(), run_config={})
    job.note_start_up()
    if role == "server":
        grid = Sockets(port)
        server(cast(Grid, grid), context)
        for stream in grid.nodes.values():
            send(stream, None)
    else:
        stream = as_stream(socket.create_connection((HOST, port)))
        while (message := pickle.load(stream)) is not None:
            send(stream, client(message, context))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
