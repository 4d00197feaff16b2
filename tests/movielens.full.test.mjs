/** examples/movielens at a small size, beside the same model trained centrally in PyTorch. */

import assert from "node:assert/strict";
import { join } from "node:path";
import { after, test } from "node:test";

import { startAggregator } from "../tools/aggregator.mjs";
import { useMovieLens } from "../tools/movielens.mjs";
import { ensurePython } from "../tools/python.mjs";
import { root } from "../tools/run.mjs";
import { run, temporaryFolder } from "./support/app.mjs";

const scratch = temporaryFolder(after);
const example = (name) => join(root, "examples/movielens", name);
const errors = (printed) => Array.from(printed.matchAll(/RMSE (\S+) on 2165/g), ([, rmse]) => Number(rmse));

test("a hundred real users come within 0.03 of central training", async (t) => {
  ensurePython();
  const ratings = useMovieLens();
  const server = await startAggregator([
    example("task.toml"),
    "--listen",
    "127.0.0.1:0",
    "--data-dir",
    scratch,
  ]);
  t.after(server.kill);
  const printed = await Promise.all([
    run(scratch, process.execPath, [example("main.mjs"), ratings, "100", "3", server.url]),
    run(scratch, "python", ["-B", example("central.py"), ratings, "100"]),
  ]);
  const [[untrained, federated], [central]] = printed.map(errors);
  t.diagnostic(printed.join(""));
  assert.ok(untrained > central + 0.1 && federated < central + 0.03, printed.join(""));
});
