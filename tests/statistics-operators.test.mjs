/** Each operator of a task's statistics, against plain arithmetic on the records of those who stayed. */

import assert from "node:assert/strict";
import { test } from "node:test";

import { dropOut, field, realTable, report, reportAll, serveStatistics } from "./support/statistics.mjs";

const NUMERIC = "count sum mean variance product minimum maximum histogram quantiles".split(" ");
const SHARES = [0, 0.1, 0.5, 0.99, 1];
const THREE = "\n[round]\nclients = 3\n";
const STRINGS = { policy: { allowStrings: true } };

const sum = (values) => values.reduce((total, value) => total + value, 0);
const near = (actual, expected, tolerance, what) =>
  assert.ok(Math.abs(actual - expected) <= tolerance, `${what}: ${actual} is not ${expected} ± ${tolerance}`);

/**
 * `binOf` places a value without the task's arithmetic.
 * The tolerances are those of docs/statistics-reference.md.
 */
function assertOperators(found, all, { type, range: [low, high], bins, binOf, resolution }, what) {
  const values = all.filter((value) => value !== null).sort((a, b) => a - b);
  const [count, mean] = [values.length, sum(values) / values.length];
  const rounding = type === "integer" ? 0 : (high - low) / 2 ** 36;
  const variance = sum(values.map((value) => (value - mean) ** 2)) / count;
  assert.equal(found.count, count, what);
  near(found.sum, sum(values), count * rounding, `${what}, sum`);
  near(found.mean, mean, rounding + 1e-12, `${what}, mean`);
  near(found.variance, variance, 2 * rounding * Math.sqrt(variance) + 1e-12 * variance, `${what}, variance`);
  const logarithm = sum(values.map(Math.log));
  near(found.logarithm, logarithm, count * 1e-12, `${what}, logarithm`);
  const product = values.reduce((all, value) => all * value);
  if (product === Infinity) assert.equal(found.product, undefined);
  else near(found.product / product, 1, count * 1e-12, `${what}, product`);

  const histogram = Array.from({ length: bins }, (_, bin) => values.filter((v) => binOf(v) === bin).length);
  assert.deepEqual(found.histogram, histogram, what);
  const slack = resolution * (1 + 1e-9);
  near(found.minimum, values[0] - resolution / 2, slack / 2, `${what}, minimum`);
  near(found.maximum, values.at(-1) + resolution / 2, slack / 2, `${what}, maximum`);
  for (const share of SHARES)
    near(
      found.quantiles[share],
      values[Math.max(0, Math.ceil(share * count) - 1)],
      slack,
      `${what} at ${share}`,
    );
}

function mostFrequent(datasets, read) {
  const texts = datasets.map((records) => records.flatMap(read));
  const entry = (text) => ({
    text,
    count: texts.flat().filter((each) => each === text).length,
    clients: texts.filter((own) => own.includes(text)).length,
  });
  return [...new Set(texts.flat())]
    .sort()
    .map(entry)
    .toSorted((a, b) => b.count - a.count);
}

test("every operator agrees on a real table, by key and over arrays, when clients drop out", async (t) => {
  const cars = realTable("cars").map((car) => ({
    ...car,
    body: Float64Array.of(car.Displacement, car.Acceleration),
    pair: [car.Cylinders, car.Horsepower],
    words: car.Name.split(" "),
  }));
  const tenths = (value) => Math.round(value * 10);
  // Each is the task's keys, and then what follows from them.
  const fields = {
    Horsepower: [{ type: "integer", range: [40, 239], bins: 200 }, (v) => v - 40, 0],
    Weight_in_lbs: [{ type: "integer", range: [1, 6000], bins: 12 }, (v) => Math.floor((v - 1) / 500), 499],
    Miles_per_Gallon: [{ range: [5, 50], bins: 450 }, (v) => tenths(v) - 50, 0.1],
    body: [{ length: 2, range: [0, 500], bins: 50 }, (v) => Math.floor(v / 10), 10],
    pair: [{ length: 2, type: "integer", range: [-10, 289], bins: 300 }, (v) => v + 10, 0],
  };
  const tables = Object.entries(fields).map(([name, [keys]]) =>
    field(name, { ...keys, operators: NUMERIC, quantiles: SHARES, by: "Origin" }),
  );
  const server = await serveStatistics(
    t,
    `[round]\nclients = 7\nstep_timeout = "5s"\n[statistics]\nmissing = "skip"\nmax_string_bytes = 40
    [statistics.keys]\nOrigin = ["USA", "Japan", "Europe", "Mars"]${tables.join("")}` +
      field("cars", { column: "Name", operators: ["count"] }) +
      field("words", { type: "string", operators: ["frequent"], top: 15, by: "Origin" }) +
      field("Name", { type: "string", operators: ["frequent"], top: 1000, min_clients: 3 }),
  );
  const datasets = Array.from({ length: 14 }, (_, client) => cars.filter((_, row) => row % 14 === client));
  const stayed = [];
  for (const [first, second, ...rest] of [datasets.slice(0, 7), datasets.slice(7)]) {
    await Promise.all([
      dropOut(server.url, first, "sharing", STRINGS),
      dropOut(server.url, second, "uploading", STRINGS),
      reportAll(server.url, rest, STRINGS),
    ]);
    stayed.push(...rest);
  }

  const results = await server.latest();
  assert.deepEqual([results.cohorts, results.clients, results.warning], [2, 10, undefined]);
  assert.deepEqual(results.fields.cars, { count: stayed.flat().length });
  assert.deepEqual(
    results.fields.Name.frequent,
    mostFrequent(stayed, (car) => car.Name).filter((each) => each.clients >= 3),
  );
  for (const origin of [undefined, "USA", "Japan", "Europe"]) {
    const own = stayed.map((records) => records.filter((car) => !origin || car.Origin === origin));
    const of = (name) => (origin ? results.fields[name].by[origin] : results.fields[name]);
    for (const [name, [keys, binOf, resolution]] of Object.entries(fields)) {
      assert.equal(results.fields[name].resolution, resolution);
      for (const [element, found] of (of(name).elements ?? [of(name)]).entries()) {
        const values = own.flat().map((car) => (keys.length ? car[name][element] : car[name]));
        assertOperators(found, values, { ...keys, binOf, resolution }, `${name}[${element}] of ${origin}`);
      }
    }
    const counts = (all) => all.map(({ text, count }) => [text, count]);
    assert.deepEqual(
      counts(of("words").frequent),
      counts(mostFrequent(own, (car) => car.words).slice(0, 15)),
    );
  }
  assert.deepEqual(results.fields.Horsepower.by.Mars, { count: 0, sum: 0, histogram: Array(200).fill(0) });
  assert.deepEqual(results.fields.body.edges.slice(0, 3), [0, 10, 20]);
});

test("integer sums are exact past 2^64, and a product has its sign and its zero", async (t) => {
  const server = await serveStatistics(
    t,
    field("big", { type: "integer", range: [-1e15, 1e15], operators: ["sum"], length: 2 }) +
      field("far", { type: "integer", range: [1e15 - 9, 1e15], operators: ["variance"] }) +
      field("factors", { type: "integer", range: [-9, 9], operators: ["product"], length: 3 }) +
      THREE,
  );
  const record = (i) => ({
    big: [10n ** 15n - BigInt(i % 7), i - 1e15],
    far: 1e15 - (i % 2) * 3,
    factors: i < 3 ? [-7, -2 - i, i] : [1, i === 3 ? -1 : 1, 9],
  });
  const all = Array.from({ length: 30_000 }, (_, i) => record(i));
  await reportAll(server.url, [all.slice(0, 1), all.slice(1), []]);
  const { big, far, factors } = (await server.latest()).fields;
  const exact = (element) => String(all.reduce((total, each) => total + BigInt(each.big[element]), 0n));
  assert.deepEqual(
    big.elements,
    [exact(0), exact(1)].map((digits) => ({ count: all.length, sum: Number(digits), digits })),
  );
  assert.equal(far.variance, 2.25);
  assert.deepEqual(
    factors.elements.map(({ product }) => product),
    [-343, 24, 0],
  );
});

test("a value that the task does not allow is an error in its client, or is clamped or skipped", async (t) => {
  const fields =
    '[statistics.keys]\nkind = ["a", 7, true]' +
    field("n", { type: "integer", range: [0, 10], operators: ["sum", "maximum"], by: "kind" }) +
    field("v", { length: 2, range: [-1, 1], operators: ["sum"] }) +
    field("s", { type: "string", operators: ["frequent"] }) +
    THREE;
  const limits = "[statistics]\nmax_string_bytes = 4\nmax_strings = 5\n";
  const lenient = 'out_of_range = "clamp"\nmissing = "skip"\nunlisted = "skip"\n';
  const [strict, lax] = await Promise.all(
    [limits, limits + lenient].map((own) => serveStatistics(t, own + fields)),
  );
  const good = { kind: "a", n: 1, v: [0.5, 0.25], s: "ok" };
  const mendable = [
    [{ n: 11 }, 'records[1].n: "11" is outside the range from 0 to 10'],
    [{ v: [0, -Infinity] }, 'records[1].v[1]: "-Infinity" is outside the range from -1 to 1'],
    [{ n: null }, "records[1].n is missing"],
    [{ v: [NaN, 0] }, "records[1].v[0] is missing"],
    [{ kind: "b" }, 'records[1].kind: "b" is not among the task\'s keys'],
    [{ s: "okéé" }, 'records[1].s: "okéé" is longer than 4 bytes'],
  ];
  const wrong = [
    [{ n: 1.5 }, 'records[1].n: "1.5" is not a whole number'],
    [{ n: "1,5" }, 'records[1].n: "1,5" is not a number'],
    [{ n: [1] }, 'records[1].n: "1" is not a number'],
    [{ s: new Date() }, 'records[1].s: "[object Object]" is not text'],
    [{ v: [0, 0, 0] }, 'records[1].v: "0,0,0" is not an array of 2'],
    [{ s: [..."abcde"] }, "the records have 6 distinct strings, and a cohort has room for 5"],
  ];
  for (const [server, cases] of [
    [strict, mendable],
    [lax, wrong],
  ])
    for (const [change, message] of cases)
      await assert.rejects(report(server.url, [good, { ...good, ...change }], STRINGS), {
        code: "invalid-data",
        message,
      });
  await assert.rejects(report(strict.url, { x: [1] }, STRINGS), { code: "invalid-data" });

  const mended = mendable.map(([change]) => ({ ...good, ...change }));
  await reportAll(
    lax.url,
    [mended, [{ ...good, kind: 7, n: "3" }], { rows: [{ ...good, kind: true, n: true }] }],
    STRINGS,
  );
  const { n, v, s } = (await lax.latest()).fields;
  assert.deepEqual([n.by.a, n.by[7].sum, n.by.true.sum], [{ count: 4, sum: 13, maximum: 10 }, 3, 1]);
  assert.deepEqual(
    v.elements.map(({ count, sum }) => ({ count, sum })),
    [
      { count: 7, sum: 3 },
      { count: 8, sum: 0.5 },
    ],
  );
  assert.deepEqual(
    s.frequent.map(({ text, count }) => [text, count]),
    [
      ["ok", 7],
      ["oké", 1],
    ],
  );
});

test("strings need the client's leave, and too many of them cost only themselves", async (t) => {
  const server = await serveStatistics(
    t,
    "[statistics]\nmax_strings = 100" +
      field("s", { type: "string", operators: ["count", "frequent"] }) +
      THREE,
  );
  await assert.rejects(
    report(server.url, () => assert.fail("the records were read")),
    { code: "policy" },
  );
  const many = [0, 1, 2].map((client) => [{ s: Array.from({ length: 100 }, (_, i) => `${client} ${i}`) }]);
  await reportAll(server.url, many, STRINGS);
  const odd = "\u{feff}<b>\0\u001b'";
  await reportAll(server.url, Array(3).fill([{ s: odd }]), STRINGS);
  const { fields, warning } = await server.latest();
  assert.deepEqual(fields.s, { count: 303, frequent: [{ text: odd, count: 3, clients: 3 }] });
  assert.match(warning, /1 of 2 cohorts/);
  const shown = await server.admin("task", "show", "t");
  assert.match(shown, /raise `statistics.max_strings`/);
  assert.ok(!shown.includes("\u001b"));

  await server.admin("task", "update", "t", "--set", "statistics.max_strings=400");
  await reportAll(server.url, many, STRINGS);
  assert.equal((await server.latest()).fields.s.frequent.length, 10);
});

for (const mechanism of ["distributed", "central"]) {
  test(`${mechanism} noise has the size that epsilon needs, and the operators hold within it`, async (t) => {
    const [bins, most, multiplier] = [4000, 4, 2];
    const server = await serveStatistics(
      t,
      `[round]\nclients = 4\n[statistics]\nmax_records = ${most}
      [privacy]\nmechanism = "${mechanism}"\nnoise_multiplier = ${multiplier}\nmax_participations = 1` +
        field("x", { type: "integer", range: [1, bins], bins, operators: ["histogram"] }),
    );
    // The last is clipped to the norm of `most` records.
    const datasets = [4, 4, 4, 100_000].map((count) => Array(count).fill({ x: 1 }));
    await Promise.all([
      dropOut(server.url, datasets[0], "uploading"),
      reportAll(server.url, datasets.slice(1)),
    ]);
    const { noise, fields } = await server.latest();
    // A record adds to a count and a bin. Of 4 clients, 1 may leave and 1 collude, and 3 added noise.
    const expected = multiplier * most * Math.SQRT2 * (mechanism === "central" ? 1 : Math.sqrt(3 / 2));
    // A server's deviation is rounded up to a whole step of the encoding.
    near(noise, expected, mechanism === "central" ? 1e-4 : 1e-6, "the stated noise");
    const [first, ...empty] = fields.x.histogram;
    near(
      Math.sqrt(sum(empty.map((count) => count ** 2)) / empty.length),
      expected,
      0.07 * expected,
      "the noise",
    );
    near(first, 12, 6 * expected, "the clipped count");
  });
}

test("with little noise, every operator is near its answer on a real table", async (t) => {
  const values = realTable("flights-20k")
    .map(({ distance }) => distance)
    .slice(0, 18_000);
  const server = await serveStatistics(
    t,
    "[statistics]\nmax_records = 6000\n[privacy]\nnoise_multiplier = 0.001\nmax_participations = 1" +
      field("distance", { range: [1, 5001], bins: 10, operators: NUMERIC }) +
      THREE,
  );
  await reportAll(
    server.url,
    [0, 1, 2].map((i) => values.slice(6000 * i, 6000 * (i + 1)).map((distance) => ({ distance }))),
  );
  const { noise, fields } = await server.latest();
  const [found, mean] = [fields.distance, sum(values) / values.length];
  const error = (6 * noise) / values.length;
  assert.ok(error < 0.01);
  near(found.count, values.length, 6 * noise, "count");
  near(found.sum, sum(values), 6 * noise * 5000, "sum");
  near(found.mean, mean, error * 5000, "mean");
  near(
    found.variance,
    sum(values.map((value) => (value - mean) ** 2)) / values.length,
    error * 5000 ** 2,
    "variance",
  );
  near(found.logarithm, sum(values.map(Math.log)), 6 * noise * Math.log(5001), "logarithm");
  near(found.quantiles[0.5], values.toSorted((a, b) => a - b)[9000], 500, "median");
  // Too few flights are longer than this to show through the noise.
  assert.deepEqual([found.minimum, found.maximum], [1, 3001]);
});

test("a client that demands noise does not show the server that its records break a rule", async (t) => {
  const server = await serveStatistics(
    t,
    "[statistics]\nmax_records = 1\n[privacy]\nnoise_multiplier = 0.01\nmax_participations = 1" +
      field("n", { range: [0, 10], operators: ["sum"] }) +
      THREE,
  );
  const options = { policy: { maxEpsilon: 1e6 } };
  await Promise.all([
    assert.rejects(report(server.url, [{ n: 4 }, { n: 11 }], options), { code: "invalid-data" }),
    ...[2, 3].map((n) => report(server.url, [{ n }], options)),
  ]);
  const { clients, noise, fields } = await server.latest();
  assert.equal(clients, 3);
  near(fields.n.sum, 5, 6 * noise * 10, "sum");
});

test("the results say when `min_clients` hides every string", async (t) => {
  const rare = { type: "string", operators: ["frequent"], min_clients: 2 };
  const server = await serveStatistics(t, field("own", rare) + field("common", rare) + THREE);
  const records = ["a", "b", "c"].map((own) => [{ own, common: "x" }]);
  await reportAll(server.url, records, STRINGS);
  const text = await server.admin("task", "results", "t");
  assert.match(text, /^Frequent in own: none, because no string has the field's `min_clients`$/m);
  assert.match(text, /^Frequent in common: "x" 3$/m);
});
