/** What `covey join` has in common with a page: reports of statistics, and a cache of models. */

import assert from "node:assert/strict";
import { mkdirSync, readdirSync, rmSync, writeFileSync } from "node:fs";
import { join as joinPath } from "node:path";
import { test } from "node:test";

import { CSV_DATA, elsewhere, join, ROWS } from "./support/elsewhere.mjs";
import { files, run } from "./support/operator.mjs";
import { serveTask, startProxy } from "./support/server.mjs";
import { field, realTable, report, reportAll, serveStatistics } from "./support/statistics.mjs";
import { DENSE, examples, THREE as THREE_TRAIN, train } from "./support/updates.mjs";

const THREE = "\n[round]\nclients = 3\n";
const AGE = field("age", { type: "integer", range: [0, 90], operators: ["sum"] });
const done = { counted: true, reason: "done", window: 0 };
const sum = (values) => values.reduce((total, value) => total + value, 0);
const ages = (...all) => all.map((age) => [{ age }]);

test("a CSV file and JavaScript's records give the right totals in one cohort", async (t) => {
  const server = await serveStatistics(
    t,
    `[statistics]\nmissing = "skip"\nunlisted = "skip"\n[statistics.keys]\nSpecies = ["Adelie", "Gentoo"]` +
      field("mass", {
        column: "Body Mass (g)",
        type: "integer",
        range: [2000, 6999],
        bins: 5,
        operators: ["sum", "histogram"],
        by: "Species",
      }) +
      field("beak", { length: 2, range: [0, 64], operators: ["mean"] }) +
      field("Island", { type: "string", operators: ["frequent"] }) +
      THREE,
  );
  const penguins = realTable("penguins").map((each) => ({
    ...each,
    beak: [each["Beak Length (mm)"], each["Beak Depth (mm)"]],
  }));
  const [first, second, third] = [0, 1, 2].map((client) => penguins.filter((_, row) => row % 3 === client));
  const table = (records) => [
    ["Species", "Island", "Body Mass (g)", "beak[0]", "beak[1]"],
    ...records.map((each) => [each.Species, each.Island, each["Body Mass (g)"], ...each.beak]),
  ];
  const plain = table(first).join("\n");
  // As a German spreadsheet saves it.
  const cell = (value, at) =>
    at === 0 ? value.toUpperCase() : at === 1 ? value : (value?.toLocaleString("de") ?? "NA");
  const rows = table(second).map((row) => row.map(cell).join(";"));
  const saved = `\u{feff}Penguins\r\n\r\n${rows.join("\r\n")}\r\n`;

  const native = (name, text) => join(t, server.url, ["--data", server.file(name, text), "--allow-strings"]);
  const results = await Promise.all([
    native("plain.csv", plain),
    native("saved.csv", saved),
    report(server.url, third, { policy: { allowStrings: true } }),
  ]);
  assert.deepEqual(results, Array(3).fill(done));

  const { cohorts, fields } = await server.latest();
  assert.equal(cohorts, 1);
  for (const species of ["Adelie", "Gentoo"]) {
    const own = penguins.filter((each) => each.Species === species);
    const masses = own.flatMap((each) => each["Body Mass (g)"] ?? []);
    const inBin = (bin) => masses.filter((mass) => Math.floor(mass / 1000) === bin).length;
    const histogram = [2, 3, 4, 5, 6].map(inBin);
    assert.deepEqual(fields.mass.by[species], { count: masses.length, sum: sum(masses), histogram });
  }
  for (const [element, { count, mean }] of fields.beak.elements.entries()) {
    const values = penguins.flatMap(({ beak }) => beak[element] ?? []);
    assert.equal(count, values.length);
    assert.ok(Math.abs(mean - sum(values) / count) < 1e-9);
  }
  const on = (text) => ({ text, count: penguins.filter(({ Island }) => Island === text).length, clients: 3 });
  assert.deepEqual(fields.Island.frequent, ["Biscoe", "Dream", "Torgersen"].map(on));
});

test("a state folder reports once in a window", async (t) => {
  const server = await serveStatistics(t, `[statistics]\nwindow = "366days"${AGE}${THREE}`);
  const args = ["--data", server.file("a.csv", "age\n1\n2\n"), "--state-dir", server.file("state")];
  const [said, [{ window }]] = await Promise.all([
    run(["join", server.url, "t", ...args]),
    reportAll(server.url, ages(10, 20)),
  ]);
  assert.equal(said, `Reported the records in window ${window}.`);
  assert.deepEqual(await join(t, server.url, args), { counted: false, reason: "already-reported", window });
  assert.deepEqual((await server.latest()).fields.age, { count: 4, sum: 33 });
  await assert.rejects(join(t, server.url, [...args, "--rounds", "2"]), { stderr: /leave out --rounds/ });
});

test("a report needs the consent that a page's needs", async (t) => {
  const strings = field("word", { type: "string", operators: ["frequent"] });
  const server = await serveStatistics(t, strings + THREE);
  const args = ["--data", server.file("a.csv", "word\nhello\n"), "--allow-http"];
  const { stderr } = await join(t, elsewhere(server.url, "http"), args, {
    XDG_STATE_HOME: server.file("state"),
  }).catch((error) => error);
  for (const flag of ["--allow-exact", "--allow-strings", "--min-clients"])
    assert.match(stderr, RegExp(flag));
});

test("a file that the task does not allow fails with its row and column", async (t) => {
  const server = await serveStatistics(
    t,
    '[statistics]\nmax_string_bytes = 4\nmax_strings = 2\n[statistics.keys]\nkind = ["a", "NA"]' +
      field("n", { type: "integer", range: [0, 10], operators: ["sum"], by: "kind" }) +
      field("s", { type: "string", operators: ["frequent"] }) +
      field("v", { length: 2, range: [-0.5, 1], operators: ["sum"] }) +
      THREE,
  );
  const good = "kind,n,s,v[0],v[1]\nNA,1,None,0,0\n";
  const cases = [
    [`${good}a,11,ok,0,0`, 'row 3, column "n": "11" is outside the range from 0 to 10'],
    [`${good}a,1.5,ok,0,0`, 'row 3, column "n": "1.5" is not a whole number'],
    [`${good}a,1 kg,ok,0,0`, 'row 3, column "n": "1 kg" is not a plain number'],
    [`${good}a,1,ok,0,-1`, 'row 3, column "v[1]": "-1" is outside the range from -0.5 to 1'],
    [`${good}a,N/A,ok,0,0`, 'row 3, column "n": "N/A" stands for a missing value; remove the row'],
    [`${good}a,1,,0,0`, 'row 3, column "s": an empty cell stands for a missing value'],
    [`${good}b,1,ok,0,0`, 'row 3, column "kind": "b" is not among the task\'s keys'],
    [`${good}a,1,okéé,0,0`, 'row 3, column "s": "okéé" is longer than 4 bytes'],
    [`${good}a,1,oke\u0301e\u0301,0,0`, '"okéé" is longer than 4 bytes'],
    [`${good}a,1,ok,0`, 'row 3, column "v[1]": the header has 5 cells, and the row has 4'],
    [`${good}Total,1,ok,0,0`, "row 3: it holds totals"],
    [`${good}a,1,x,0,0\na,1,y,0,0`, "the records have 3 distinct strings, and a cohort has room for 2"],
    ["kind,n,s,v\na,1,ok,0", 'there is no column "v[0]" among "kind", "n", "s", "v"'],
  ];
  for (const [text, message] of cases) {
    const args = ["--data", server.file("a.csv", text), "--allow-strings", "--max-wait", "5s"];
    await assert.rejects(join(t, server.url, args), ({ stderr }) => stderr.includes(message), message);
  }
});

test("under noise a file that does not fit is reported as no records, and spends the budget", async (t) => {
  const privacy = "[privacy]\nnoise_multiplier = 1e-6\nmax_participations = 1";
  const server = await serveStatistics(t, `[statistics]\nmax_records = 1${AGE}${privacy}${THREE}`);
  const args = (text) => ["--data", server.file("a.csv", text), "--state-dir", server.file("state")];
  await Promise.all([
    assert.rejects(join(t, server.url, args("age\n50\n91\n")), { stderr: /no records[^]*row 3/ }),
    reportAll(server.url, ages(20, 30)),
  ]);
  const { clients, fields } = await server.latest();
  assert.deepEqual([clients, fields.age.count, Math.round(fields.age.sum)], [3, 2, 50]);

  // The server forgets, and the device does not.
  await server.admin("task", "delete", "t");
  await server.admin("task", "create", server.file("task.toml"));
  assert.equal((await join(t, server.url, args("age\n50\n"))).reason, "budget-spent");
});

test("a restart downloads only what the cache lacks, and no state of the cache stops it", async (t) => {
  const [server, file] = [await serveTask(t, DENSE, THREE_TRAIN + CSV_DATA), files(t)];
  let downloads = 0;
  const url = await startProxy(
    t,
    server.url,
    ({ route }) => void (downloads += /^[0-9a-f]{64}$/.test(route)),
  );
  const args = ["--data", file("rows.csv", ROWS), "--state-dir", file("state"), "--rounds", "1"];
  /** Trains, and gives how many blobs it downloaded. */
  const start = async (others) => {
    downloads = 0;
    const [{ reason }] = await Promise.all([
      join(t, url, others ? args : [...args, "--max-wait", "300ms"]),
      ...Array.from({ length: others }, () => train(server.url, examples(5, 1))),
    ]);
    assert.equal(reason, others ? "done" : "max-wait");
    return downloads;
  };
  // The graph, `[data]` and the weights. Each round makes new weights.
  assert.deepEqual([await start(0), await start(2), await start(2), await start(0)], [3, 0, 1, 1]);
  const folder = joinPath(file("state/cache"), readdirSync(file("state/cache"))[0]);
  const blobs = () => readdirSync(folder).filter((name) => name !== "index.json");
  assert.equal(blobs().length, 3);

  for (const name of [...blobs(), "stray"]) writeFileSync(joinPath(folder, name), "damaged");
  assert.deepEqual([await start(0), await start(0), blobs().length], [3, 0, 3]);
  writeFileSync(joinPath(folder, "index.json"), "[{");
  assert.deepEqual([await start(2), await start(0), await start(0), blobs().length], [0, 1, 0, 3]);

  // Nothing can be written in place of a folder, nor under a file.
  rmSync(joinPath(folder, "index.json"));
  mkdirSync(joinPath(folder, "index.json"));
  assert.deepEqual([await start(0), await start(0), await start(0)], [0, 3, 0]);
  rmSync(file("state/cache"), { recursive: true });
  file("state/cache", "a file");
  assert.equal(await start(2), 3);
});
