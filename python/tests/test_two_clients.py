"""A federation of two, and what its round's record says of clients that give no loss."""

import covey
import pytest
from federation import (
    PATIENCE,
    assert_moved,
    latest,
    moves,
    shown,
    start,
    train,
    write_task,
)

TWO = "[round]\nclients = 2\n"


@pytest.mark.parametrize("sums", ["", '[helper]\n[privacy]\nmechanism = "none"\n'])
def test_a_client_that_has_not_asked_refuses(serve, tmp_path, sums):
    server = serve(write_task(tmp_path, TWO + sums))
    with pytest.raises(
        covey.CoveyError, match="each client learns the other's update"
    ) as refusal:
        train(server, {}, lambda *_: pytest.fail("it trained"))
    assert refusal.value.code == "policy" and "min_clients=2" in str(refusal.value)


def test_a_record_has_the_means_that_both_gave(serve, tmp_path):
    server = serve(write_task(tmp_path, TWO))
    clients = [
        covey.connect(server.url, policy=covey.Policy(min_clients=2)) for _ in range(2)
    ]
    for second, expected in [
        (covey.Trained(3, loss=4, accuracy=1), (3.5, 0.875)),
        (covey.Trained(3, loss=4), (3.5, None)),
        (covey.Trained(3, accuracy=1), (None, 0.875)),
        (3, (None, None)),
    ]:
        fits = moves(0.04, covey.Trained(1, loss=2, accuracy=0.5)), moves(0.08, second)
        for call in [
            start(train, client, {}, fit)
            for client, fit in zip(clients, fits, strict=True)
        ]:
            call.result(PATIENCE)
        record = shown(server)["last"]
        assert (record["loss"], record["accuracy"]) == expected
        assert (record["clients"], record["examples"], record["saturated_clients"]) == (
            2,
            4,
            0,
        )
    assert_moved(latest(server), 4 * 0.07)
