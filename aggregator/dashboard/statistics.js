/** A task that gathers statistics: where it stands, and a card for each field of the chosen window. */

import { byId, figures, html, show, svg, table } from "./dom.js";
import { NONE, count, decimal, when } from "./format.js";

/** @import { Column } from "./dom.js" */
/** @import { FieldSummary, Results, Status } from "./replies.js" */
/** @typedef {{ label: string, summary: FieldSummary }} Row */

/** More rows are left to the API, and more bins are drawn together. */
const MOST_ROWS = 50;
const MOST_BARS = 200;

const precise = new Intl.NumberFormat(undefined, { maximumSignificantDigits: 6 }).format;

/** @param {number | string | undefined} value A large sum is a string of digits. */
function number(value) {
  if (value === undefined) return NONE;
  if (typeof value === "string" || Number.isSafeInteger(value)) return BigInt(value).toLocaleString();
  return Math.abs(Math.log10(Math.abs(value))) < 6 ? precise(value) : decimal(value);
}

/** @param {Status} status */
export function standing({ run, reports, statistics = [], task }) {
  const [latest, window] = [statistics.at(-1), task.statistics?.window];
  return [
    html("h2", {}, `Run ${count(run)}`),
    figures([
      ["Reports", count(reports), "in this run"],
      window ? ["Window", window, "a client counts once in each"] : ["Window", NONE, "a client counts once"],
    ]),
    html("p", { class: "note" }, latest ? `Last cohort: ${when(latest.updated)}` : "No cohort has reported."),
  ];
}

/**
 * @param {string} label
 * @param {FieldSummary} summary
 * @returns {Row[]}
 */
function rowsOf(label, summary) {
  const own = summary.elements?.map((element, i) => ({ label: `${label} [${i}]`, summary: element }));
  const keyed = Object.entries(summary.by ?? {}).flatMap(([key, part]) => rowsOf(key, part));
  return [...(own ?? [{ label, summary }]), ...keyed];
}

/**
 * @param {string} name
 * @param {Row[]} rows
 */
function answers(name, rows) {
  const operators = /** @type {const} */ (["count", "sum", "mean", "variance", "product", "logarithm"]);
  const shares = new Set(rows.flatMap(({ summary }) => Object.keys(summary.quantiles ?? {})));
  /** @type {[string, (summary: FieldSummary) => number | string | undefined][]} */
  const readers = [];
  for (const key of [...operators, /** @type {const} */ ("minimum")])
    readers.push([key, (each) => (key === "sum" && each.digits) || each[key]]);
  for (const share of [...shares].sort())
    readers.push([`quantile ${share}`, (each) => each.quantiles?.[share]]);
  readers.push(["maximum", (each) => each.maximum]);
  /** @type {Column<Row>[]} */
  const columns = readers
    .filter(([, read]) => rows.some(({ summary }) => read(summary) !== undefined))
    .map(([title, read]) => ({
      title: title.replace(/./, (letter) => letter.toUpperCase()),
      kind: "number",
      cell: ({ summary }) => number(read(summary)),
    }));
  if (rows.some(({ summary }) => summary.histogram))
    columns.push({ title: "Histogram", kind: "prose", cell: ({ summary }) => bars(summary.histogram ?? []) });
  /** @param {Row} row */
  const strings = ({ summary }) => summary.frequent?.map((each) => `“${each.text}” ${count(each.count)}`);
  if (rows.some(strings))
    columns.push({ title: "Most frequent", kind: "prose", cell: (row) => strings(row)?.join(", ") });
  return table(name, [{ title: "Of", cell: ({ label }) => label }, ...columns], rows.slice(0, MOST_ROWS));
}

/** @param {number[]} bins */
function bars(bins) {
  const size = Math.ceil(bins.length / MOST_BARS);
  const heights = Array.from({ length: Math.ceil(bins.length / size) }, (_, i) =>
    Math.max(
      0,
      bins.slice(i * size, (i + 1) * size).reduce((sum, each) => sum + each),
    ),
  );
  const top = Math.max(1, ...heights);
  const d = heights.map((height, i) => `M${i} ${top}v${-height}h0.9v${height}z`).join("");
  const label = `A histogram whose highest bar is ${count(top)}`;
  const viewBox = `0 0 ${heights.length} ${top}`;
  return svg(
    "svg",
    { class: "bins series-0", viewBox, preserveAspectRatio: "none", role: "img", "aria-label": label },
    svg("path", { d }),
  );
}

/** @param {[string, FieldSummary]} field */
function card([name, field]) {
  const [rows, { edges, resolution }] = [rowsOf("all", field), field];
  const notes = [
    edges && `${count(edges.length - 1)} bins from ${number(edges[0])} to ${number(edges.at(-1))}.`,
    resolution && `What comes from the bins is within ${number(resolution)}.`,
    rows.length > MOST_ROWS && `The API has ${count(rows.length - MOST_ROWS)} more rows.`,
  ].filter(Boolean);
  const note = notes.length > 0 && html("p", { class: "note" }, notes.join(" "));
  return html("section", { class: "card" }, html("h3", {}, name), answers(name, rows), note);
}

/** @param {Results[] | undefined} windows Only a task with statistics has any. */
export function showStatistics(windows) {
  byId("results").hidden = !windows?.length;
  const choice = /** @type {HTMLSelectElement} */ (byId("window"));
  const chosen = windows?.find(({ window }) => String(window) === choice.value);
  const results = chosen ?? windows?.at(-1);
  if (!windows || !results) return;
  const options = windows.map(({ window, start }) =>
    html("option", { value: window }, `From ${when(start)}`),
  );
  show(choice, html("option", { value: "" }, "Latest window"), ...options.reverse());
  choice.value = String(chosen?.window ?? "");
  choice.hidden = !results.start;
  const notes = [
    `${count(results.clients)} clients in ${count(results.cohorts)} cohort${results.cohorts > 1 ? "s" : ""}`,
    results.start && `from ${when(results.start)} to ${when(results.end)}`,
    results.noise && `with noise that deviates a count by ${decimal(results.noise)}`,
  ];
  show(
    byId("fields"),
    html("p", { class: "note" }, `${notes.filter(Boolean).join(", ")}.`),
    results.warning && html("p", { class: "note warning" }, `Warning: ${results.warning}.`),
    ...Object.entries(results.fields).map(card),
  );
}
