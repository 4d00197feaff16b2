"""`client.report`, against pandas and against the same rows in a CSV file."""

import re
from pathlib import Path

import covey
import numpy as np
import pandas as pd
import pytest
from federation import PATIENCE, results, start

TWO = "[round]\nclients = 2\n"
FAINT = "[privacy]\nnoise_multiplier = 0.0005\nmax_participations = 1\n"
MASS = """
[statistics.keys]
species = ["Adelie", "Gentoo"]
[statistics.fields.mass]
range = [0, 10]
operators = ["mean", "variance"]
by = "species"
"""
KINDS = """missing = "skip"
[statistics.keys]
year = ["2007", "2008"]
tagged = ["true", "false"]
day = ["2026-03-01", "2026-03-02"]
nest = ["north", "south"]
[statistics.fields]
eggs = { type = "integer", range = [0, 9], operators = ["sum"], by = "year" }
share = { range = [0, 0.1], operators = ["mean"], by = "tagged" }
adult = { type = "integer", range = [0, 1], operators = ["sum"], by = "day" }
7 = { range = [0, 9], operators = ["sum"], by = "nest" }
bill = { range = [0, 9], length = 2, operators = ["sum"] }
ring = { type = "string", operators = ["frequent"], min_clients = 1 }
"""


def write_task(folder, settings, name="t"):
    text = f'name = "{name}"\n{TWO}[statistics]\npublic = true\n{settings}'
    (folder / f"{name}.toml").write_text(text)
    return folder / f"{name}.toml"


def connect(server):
    return covey.connect(
        server.url, policy=covey.Policy(min_clients=2, allow_strings=True)
    )


def report(server, records, task="t", **options):
    options = {"max_wait": PATIENCE, "progress": False} | options
    return start(connect(server).report, task, records, **options)


def penguins(count):
    rng = np.random.default_rng(count)
    species = rng.choice(["Adelie", "Gentoo"], count)
    return pd.DataFrame({"species": species, "mass": rng.uniform(2, 7, count)})


@pytest.mark.parametrize(
    "records, sums",
    [
        ("", ""),
        ("max_records = 40", FAINT),
        ("", '[helper]\n[privacy]\nmechanism = "none"'),
        ("max_records = 40", f"[helper]\n{FAINT}"),
    ],
)
def test_the_answers_are_those_of_pandas(serve, tmp_path, records, sums):
    server, frames = (
        serve(write_task(tmp_path, records + MASS + sums)),
        [penguins(40), penguins(31)],
    )
    for call in [report(server, frame) for frame in frames]:
        assert call.result(PATIENCE) == covey.ReportResult(True, "done", 0)
    found = results("statistics", server)["fields"]["mass"]["by"]
    # Noise moves a count by a deviation of under 0.06, and a variance by under 0.05.
    error = 0.5 if records else 1e-8
    for species, mass in pd.concat(frames).groupby("species")["mass"]:
        answers = [found[species][name] for name in ("count", "mean", "variance")]
        assert answers == pytest.approx(
            [len(mass), mass.mean(), mass.var(ddof=0)], abs=error
        )


def test_a_frame_dicts_and_a_file_are_read_alike(serve, tmp_path):
    frame = pd.DataFrame(
        {
            "Year": [2007, 2008, np.nan, 2008],
            "eggs": pd.array([2, 3, 4, None], "Int64"),
            "tagged": pd.array([True, False, True, None], "boolean"),
            "share": np.array([0.1, 0.05, np.nan, 0.1], np.float32),
            "day": pd.to_datetime(["2026-03-01", "2026-03-02", None, "2026-03-02"]),
            "adult": [True, False, True, True],
            7: [1.5, None, pd.NA, "2"],
            "bill": [np.array([1, 2.5]), [3, None], None, (1, 1)],
            "ring": [104, np.nan, 104, 7],
            "unread": [{}, set(), b"\xff", object()],
        },
        index=pd.CategoricalIndex(["north", "south", None, "SOUTH"], name="nest"),
    )
    dicts = [
        {
            "nest": "north",
            "year": 2007,
            "eggs": 2,
            "tagged": True,
            "share": np.float32(0.1),
        }
        | {"day": "2026-03-01", "adult": True, 7: 1.5, "bill": [1, 2.5], "ring": 104.0},
        {"nest": "south", "year": 2008, "eggs": 3, "tagged": False, "share": 0.05}
        | {
            "day": np.datetime64("2026-03-02"),
            "adult": 0,
            "bill": np.array([3, np.nan]),
        },
        {"eggs": 4, "tagged": np.True_, "day": pd.NaT, "adult": 1, "ring": ["104"]},
        {
            "nest": "SOUTH",
            "year": "2008",
            "share": 0.1,
            "day": "2026-03-02",
            "adult": "yes",
        }
        | {7: 2, "bill": (1, 1), "ring": 7},
    ]
    text = """nest;Year;eggs;tagged;share;day;adult;7;bill[0];bill[1];ring
north;2007;2;True;0,1;2026-03-01;True;1,5;1;2,5;104
south;2008;3;False;0,05;2026-03-02;False;;3;;
;;4;True;;;True;NA;;;104
SOUTH;2008;;;0,1;2026-03-02;True;2;1;1;7
"""
    (tmp_path / "rows.csv").write_text(text, "utf-16")
    categories = frame.astype(
        dict.fromkeys(["Year", "tagged", "share", "day"], "category")
    )
    forms = {
        "frame": frame,
        "categories": categories,
        "dicts": dicts,
        "file": tmp_path / "rows.csv",
    }
    server = serve(*(write_task(tmp_path, KINDS, name) for name in forms))
    calls = [report(server, records, name) for name, records in [*forms.items()] * 2]
    assert all(call.result(PATIENCE).counted for call in calls)

    found, *others = (results("statistics", server, name)["fields"] for name in forms)
    assert others == [found] * 3
    sums = {
        name: [each["sum"] / 2 for each in found[name]["by"].values()]
        for name in ("eggs", "adult", "7")
    }
    assert sums == {"eggs": [2, 3], "adult": [1, 1], "7": pytest.approx([1.5, 2])}
    assert found["share"]["by"]["true"]["mean"] == pytest.approx(0.1, abs=1e-10)
    assert [each["sum"] for each in found["bill"]["elements"]] == pytest.approx([10, 7])
    assert [each["count"] for each in found["bill"]["elements"]] == [6, 4]


def test_strings_are_counted_as_people_wrote_them(serve, tmp_path):
    field = '[statistics.fields.word]\ntype = "string"\noperators = ["frequent"]\nmin_clients = 1'
    server = serve(write_task(tmp_path, f'missing = "skip"\n{field}'))
    words = pd.Series(
        ["None", " cafe\u0301", "caf\u00e9", None, "total"], dtype="category"
    )
    calls = [
        report(server, words.to_frame("word")),
        report(server, [{"word": 104.0}, {}]),
    ]
    assert all(call.result(PATIENCE).counted for call in calls)
    frequent = results("statistics", server)["fields"]["word"]["frequent"]
    expected = {"caf\u00e9": 2, "None": 1, "total": 1, "104": 1}
    assert {each["text"]: each["count"] for each in frequent} == expected


def test_bad_records_are_named_and_nothing_is_sent(serve, tmp_path):
    server, good = serve(write_task(tmp_path, MASS)), penguins(3)
    (tmp_path / "rows.csv").write_text("species,mass\nAdelie,11\n")
    for records, expected in [
        (
            good.assign(mass=[1, np.nan, 2]),
            r'records\[1\], column "mass": an empty cell',
        ),
        (good.assign(mass=[1, 2, np.inf]), r'records\[2\], column "mass": "inf"'),
        (good.assign(species="Emperor"), "not among the task's keys"),
        (good.assign(mass=[[1], [2], [3]]), "a list is not a number"),
        (good.assign(mass=[{}, 2, 3]), 'column "mass": a dict is neither'),
        (good.drop(columns="mass"), 'there is no column "mass"'),
        (good[["species", "mass", "mass"]], 'several columns are named "mass"'),
        ([{"species": "Adelie"}], r'records\[0\], column "mass"'),
        ([{"species": "\ud800", "mass": 1}], "not valid Unicode"),
        (tmp_path / "rows.csv", 'rows.csv: row 2, column "mass": "11" is outside'),
        (str(tmp_path / "absent.csv"), "absent.csv: No such file"),
    ]:
        error = report(server, records).exception(PATIENCE)
        assert error.code == "invalid-data" and re.search(expected, str(error)), error
    for records, options in [
        ({"mass": [1]}, {}),
        (good["mass"], {}),
        (good, {"decimal": ","}),
    ]:
        assert (
            report(server, records, **options).exception(PATIENCE).code
            == "invalid-options"
        )
    assert not connect(server).status("t").get("statistics")

    for call in report(server, pd.DataFrame()), report(server, []):
        assert call.result(PATIENCE).counted
    assert results("statistics", server)["fields"]["mass"]["count"] == 0


class Unprintable:
    def __str__(self):
        raise RuntimeError("no text")


@pytest.mark.parametrize("mass", [11, Unprintable()])
def test_under_noise_bad_records_fail_only_after_the_upload(serve, tmp_path, mass):
    server = serve(write_task(tmp_path, f"max_records = 40{MASS}{FAINT}"))
    bad = [{"species": "Adelie", "mass": 1}] * 9 + [{"species": "Adelie", "mass": mass}]
    calls = report(server, penguins(20)), report(server, bad)
    assert calls[0].result(PATIENCE).counted
    assert calls[1].exception(PATIENCE).code == "invalid-data"
    assert results("statistics", server)["fields"]["mass"]["count"] == pytest.approx(
        20, abs=1
    )


def test_the_guides_block_runs(serve, tmp_path, capsys):
    guide = (Path(__file__).parents[2] / "docs/statistics.md").read_text()
    task, block = (
        re.search(f"```{kind}\n(.*?)```", guide, re.DOTALL)[1]
        for kind in ("toml", "python")
    )
    # Without its window, whose end could fall within the test.
    task = (
        task.replace('window = "1h"', "").split("[round]")[0] + "[round]\nclients = 3"
    )
    (tmp_path / "task.toml").write_text(task)
    server = serve(tmp_path / "task.toml")
    for call in [start(exec, block, {"url": server.url}) for _ in range(3)]:
        call.result(PATIENCE)
    assert capsys.readouterr().out.count("4475") == 3
