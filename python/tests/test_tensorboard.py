"""`covey.TensorBoard`, read back with TensorBoard's own reader."""

import sys

import covey
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def read(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {
        tag: [
            (event.step, event.value, event.wall_time) for event in events.Scalars(tag)
        ]
        for tag in events.Tags()["scalars"]
    }


def test_each_number_is_a_scalar_as_soon_as_it_is_logged(tmp_path):
    board = covey.TensorBoard(tmp_path / "runs/first")
    unlogged = {"version": 9, "accuracy": None, "overflowed": False, "precision": "ok"}
    board(
        {"round": 1, "time": "1970-01-01T00:01:00Z", "loss": 0.5, "seconds.share": 2}
        | unlogged
    )
    assert read(board.folder) == {"loss": [(1, 0.5, 60)], "seconds/share": [(1, 2, 60)]}

    board({"round": 2, "outcome": "failed", "report.seated": 3})
    # A notebook's cell that is run again makes a second callback for the folder.
    covey.TensorBoard(board.folder)(
        {"round": 2, "time": "1970-01-01T00:02:00Z", "loss": 0.25}
    )
    assert read(board.folder) == {
        "loss": [(1, 0.5, 60), (2, 0.25, 120)],
        "seconds/share": [(1, 2, 60)],
    }


def test_a_missing_tensorboard_fails_before_any_round(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(ImportError, match="pip install tensorboard"):
        covey.TensorBoard(tmp_path)
