/** Five studios find their films' means and variances, and then train a linear SVM with that scaling. */

import { connect } from "@covey/sdk";

import { heldOut, training } from "./films.mjs";

const SERVER = process.argv[2] ?? "http://127.0.0.1:8470";
const FEATURES = ["budget", "votes", "audience", "critics"];
const STUDIOS = 5;

const studios = await Promise.all(
  Array.from({ length: STUDIOS }, async (_, studio) => ({
    client: await connect(SERVER),
    rows: training.filter((_, row) => Math.floor((row * STUDIOS) / training.length) === studio),
  })),
);
const operator = await connect(SERVER);

await Promise.all(studios.map(({ client, rows }) => client.report("scaling", rows)));
const fields = (await operator.status("scaling")).statistics?.[0]?.fields ?? {};
const found = FEATURES.map((name) => {
  const { mean = NaN, variance = NaN } = fields[name] ?? {};
  console.log(`${name}: mean ${mean.toPrecision(9)}, variance ${variance.toPrecision(9)}`);
  return { scale: 1 / Math.sqrt(variance), offset: -mean / Math.sqrt(variance) };
});

const data = { scale: found.map(({ scale }) => scale), offset: found.map(({ offset }) => offset) };
const changed = await fetch(`${SERVER}/v1/admin/tasks/svm`, {
  method: "PATCH",
  headers: { authorization: `Bearer ${process.env.COVEY_ADMIN_TOKEN}` },
  body: JSON.stringify({ data }),
});
if (!changed.ok) throw new Error(await changed.text());

await Promise.all(studios.map(({ client, rows }) => client.train("svm", { rows }, { rounds: "all" })));
const model = await operator.model("svm");
const scores = await model.predict({ rows: heldOut });
const right = heldOut.filter(({ hit }, row) => hit === Number(scores[row]) > 0).length;
console.log(`accuracy: ${((100 * right) / heldOut.length).toFixed(1)}% of ${heldOut.length} held-out films`);

model.dispose();
for (const { client } of [...studios, { client: operator }]) client.close();
