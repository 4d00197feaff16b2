/** Makes the plots and tables of docs/learning-results.md on `skew` or on `speed`, whichever is named. */

import { savePlot, simulate } from "./runs.mjs";

/** @typedef {import("./runs.mjs").Line} Line */

/** The settings were chosen with seed 100. */
const SEEDS = [1, 2];
const ACCURACY = "Best test accuracy so far (%)";

/**
 * @param {string} label
 * @param {string} task
 * @param {string} flags
 */
function experiment(label, task, flags) {
  return { label, runs: SEEDS.map((seed) => simulate(task, `${flags} --seed ${seed}`)) };
}

const mean = (/** @type {number[]} */ values) => values.reduce((sum, value) => sum + value) / values.length;
const best = (/** @type {Line[]} */ lines) => 100 * Math.max(...lines.map((line) => line.test_accuracy));
/** @type {(lines: Line[], goal: number) => Line | undefined} */
const reaching = (lines, goal) => lines.find((line) => line.test_accuracy >= goal);

/**
 * Each run's best accuracy so far, and their mean.
 * @param {{ label: string, runs: Line[][] }} experiment
 * @param {"round" | "elapsed"} x
 */
function curves({ label, runs }, x) {
  /** @type {(lines: Line[]) => import("./plot.mjs").Point[]} */
  const curve = (lines) => lines.map((line, i) => [line[x], best(lines.slice(0, i + 1))]);
  const all = runs.map(curve);
  /** @type {(i: number, axis: 0 | 1) => number} */
  const middle = (i, axis) => mean(all.map((points) => points[i]?.[axis] ?? NaN));
  /** @type {import("./plot.mjs").Point[]} */
  const points = (all[0] ?? []).map((_, i) => [middle(i, 0), middle(i, 1)]);
  return { label, points, runs: all };
}

/**
 * Prints a row of a table, in which a cell has a figure for each seed.
 * @param {{ label: string, runs: Line[][] }} experiment
 * @param {((lines: Line[]) => string | number | undefined)[]} columns
 */
function printRow({ label, runs }, columns) {
  const cells = columns.map((column) => runs.map((lines) => column(lines) ?? "–").join(", "));
  console.log(`| ${[label, ...cells].join(" | ")} |`);
}

function skew() {
  const flags = "--clients 100 --partition shards:2";
  const all = [
    experiment("FedAvg", "fedavg", flags),
    experiment("Adam", "adam", flags),
    experiment("Adagrad with momentum", "adagrad", flags),
  ];
  for (const each of all)
    printRow(each, [
      (lines) => reaching(lines, 0.95)?.round,
      (lines) => best(lines.slice(0, 80)).toFixed(1),
      (lines) => (lines.length < 200 ? undefined : best(lines).toFixed(1)),
    ]);
  savePlot("skew", {
    title: "MNIST, two label shards a client",
    x: { label: "Round", ticks: [0, 25, 50, 75, 100, 125, 150, 175, 200] },
    y: { label: ACCURACY, ticks: [80, 84, 88, 92, 96, 100] },
    series: all.map((each) => curves(each, "round")),
    goal: 95,
  });
}

function speed() {
  const flags = "--clients 100 --speed-spread 10";
  const all = [
    experiment("Synchronous", "sync", flags),
    experiment("Synchronous, over-selected", "over-selected", `${flags} --over-select`),
    experiment("Asynchronous", "async", flags),
  ];
  /** @type {(lines: Line[], key: "clients" | "discarded") => number} */
  const total = (lines, key) =>
    lines.slice(0, reaching(lines, 0.96)?.round).reduce((sum, line) => sum + line[key], 0);
  for (const each of all)
    printRow(each, [
      (lines) => reaching(lines, 0.96)?.elapsed.toFixed(0),
      (lines) => reaching(lines, 0.96)?.round,
      (lines) => total(lines, "clients"),
      (lines) => total(lines, "discarded"),
    ]);
  savePlot("speed", {
    title: "MNIST, speeds spread tenfold, 26 clients training at once",
    x: { label: "Simulated seconds", ticks: [0, 25, 50, 75, 100, 125, 150, 175, 200] },
    y: { label: ACCURACY, ticks: [88, 90, 92, 94, 96, 98] },
    series: all.map((each) => curves(each, "elapsed")),
    goal: 96,
  });
}

const chosen = new Map(Object.entries({ skew, speed })).get(process.argv[2] ?? "");
if (!chosen) throw new Error("usage: node examples/mnist/experiments.mjs skew|speed");
chosen();
