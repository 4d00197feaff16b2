"""What a user does with the wheel alone, from arrays to trained weights."""

import importlib.util
import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import covey
import numpy as np

assert Path(covey.__file__).is_relative_to(sys.prefix)
assert not importlib.util.find_spec("torch") and not shutil.which("node")

subprocess.run(["covey", "init", "plants"], check=True)
run = covey.simulate("plants", "plants/page/sample.csv", clients=3, progress=False)
# Guessing gets a third right.
assert run.records[-1]["test_accuracy"] > 0.6
assert run.state_dict["0.weight"].shape == (16, 4)

covey.export({"w": np.zeros(4, np.float32)}, None, "sum")
command = "covey serve sum/task.toml --json --listen 127.0.0.1:0"
command += " --metrics-listen 127.0.0.1:0"
with subprocess.Popen(command.split(), stdout=subprocess.PIPE) as server:
    try:
        assert server.stdout
        url = json.loads(server.stdout.readline())["listening"]

        def take_part(count: int) -> None:
            def fit(model: dict[str, np.ndarray], _: covey.Plan) -> int:
                model["w"] += count / 100
                return count

            covey.connect(url).train("sum", {}, fit, max_wait=60, progress=False)

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(take_part, [1, 2, 3]))
        admin = covey.Admin(url, Path("covey-data/admin-token").read_text())
        np.testing.assert_allclose(admin.pull("sum")["w"], 0.14 / 6, atol=1e-5)
    finally:
        server.send_signal(signal.SIGINT)
assert server.returncode == 0
