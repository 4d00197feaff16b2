/** A page, of this release and of the last, that meets a task with no graph. */

import assert from "node:assert/strict";
import { join } from "node:path";
import { pathToFileURL } from "node:url";

import * as present from "@covey/sdk";

import { useReleasedPackage } from "../tools/released.mjs";
import { files, serve } from "./support/operator.mjs";
import { fullTest, test } from "./support/tiers.mjs";
import { THREE, examples } from "./support/updates.mjs";

/** A safetensors file of four zeros. */
function tensors() {
  const header = Buffer.from(JSON.stringify({ w: { dtype: "F32", shape: [4], data_offsets: [0, 16] } }));
  const length = Buffer.alloc(8);
  length.writeBigUInt64LE(BigInt(header.length));
  return Buffer.concat([length, header, Buffer.alloc(16)]);
}

const NOISE = "[privacy]\nclip_norm = 1\nnoise_multiplier = 1\nmax_participations = 1";

/** Under noise a failure that may depend on the data is sent as zeros, and paid for. This one must not be. */
async function assertRefused(t, { connect }, settings, message) {
  const server = await serve(t, [], { model: files(t)("model.safetensors", tensors()), settings });
  const client = await connect(server.url);
  t.after(() => client.close());
  const [phases, refusal] = [new Set(), { code: "invalid-model", message }];
  const onProgress = ({ phase }) => phases.add(phase);
  // A client that had paid for its one participation would end with "budget-spent" the second time.
  for (let time = 0; time < 2; time++)
    await assert.rejects(client.train("t", examples(5, 1), { onProgress }), refusal);
  await assert.rejects(client.model("t"), refusal);
  assert.ok(phases.has("downloading"));
  for (const phase of ["failed", "waiting", "uploading"]) assert.ok(!phases.has(phase), phase);
}

const COHORT = `${THREE}\nmin_clients = 3\n${NOISE}`;

for (const [protocol, settings] of Object.entries({ cohorts: COHORT, "a helper": "[helper]" })) {
  test(`with ${protocol}, a page hears that the task has no graph, and spends nothing`, (t) =>
    assertRefused(t, present, settings, /the task has no graph, so only Python clients/));
}

fullTest("the released package refuses a task with no graph too", async (t) => {
  const released = await import(pathToFileURL(join(useReleasedPackage(), "node.js")));
  await assertRefused(t, released, COHORT, /its graph has no output/);
});
