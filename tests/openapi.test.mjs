/** The admin API's replies against the types that its description gives, with which the dashboard is checked. */

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";

import { connect } from "@covey/sdk";

import { describedTypes } from "../tools/dashboard-types.mjs";
import { root } from "../tools/run.mjs";
import { run, temporaryFolder } from "./support/app.mjs";
import * as operator from "./support/operator.mjs";
import { field, reportAll, serveStatistics } from "./support/statistics.mjs";
import { THREE, examples, train } from "./support/updates.mjs";

const SEEDS = [1, 2, 3];

test("tasks of each kind answer with the described keys and types, and no others", async (t) => {
  const evaluated = await operator.serve(t, [], { settings: `${THREE}\n[evaluate]` });
  const privacy = "[privacy]\nclip_norm = 1.0\nnoise_multiplier = 2.0";
  const noised = await operator.serve(t, [], { settings: `${THREE}\n${privacy}` });
  for (const { url } of [evaluated, noised])
    await Promise.all(SEEDS.map((seed) => train(url, examples(4, seed))));
  const evaluate = async (seed) => {
    const client = await connect(evaluated.url);
    await client.evaluate("t", examples(4, seed)).finally(() => client.close());
  };
  await Promise.all(SEEDS.map(evaluate));
  const x = field("x", { range: [0, 4], operators: ["sum", "histogram"] });
  const counted = await serveStatistics(t, `[statistics]\nwindow = "300days"${x}[round]\nclients = 3`);
  await reportAll(
    counted.url,
    SEEDS.map((x) => [{ x }]),
  );

  const replies = [await evaluated.status(), await noised.status(), await counted.get("")];
  assert.ok(replies[0].evaluations.length && replies[1].privacy && replies[2].statistics.length);
  const folder = temporaryFolder((remove) => t.after(remove));
  const types = await describedTypes();
  assert.doesNotMatch(types, /: (unknown|\{\})/, "every object has a schema");
  // TypeScript refuses a literal with a key that its type lacks.
  const file = join(folder, "replies.ts");
  writeFileSync(file, `${types}\nexport const replies: TaskStatus[] = ${JSON.stringify(replies, null, 1)};`);
  assert.equal(await run(folder, join(root, "node_modules/.bin/tsc"), ["--noEmit", "--strict", file]), "");
});
