/** A task that gathers statistics: where it stands, and a card for each field of the chosen window. */

import { ALL_DIGITS, answer } from "./digits.js";
import { byId, figures, html, show, table } from "./dom.js";
import { NONE, count, decimal, when } from "./format.js";
import { histogram } from "./histogram.js";

/** @import { Column } from "./dom.js" */
/** @import { FieldSummary, Results, TaskStatus } from "./openapi.js" */
/** @typedef {{ label: string, summary: FieldSummary }} Row */

/** More rows are left to the API. */
const MOST_ROWS = 50;

const NOISED = "± gives the noise's standard deviation, or a bin's width if larger.";
const ROUNDED = "± gives about how far the bins or rounding can move an answer.";

const OPERATORS = /** @type {const} */ ([
  "count",
  "sum",
  "mean",
  "variance",
  "product",
  "logarithm",
  "minimum",
]);

/**
 * @param {FieldSummary} summary
 * @param {(typeof OPERATORS)[number] | "maximum"} operator
 */
function operatorText(summary, operator) {
  const [value, error] = [summary[operator], summary.errors?.[operator]];
  if (typeof value !== "number") return undefined;
  if (operator !== "sum") return answer(value, error);
  // A sum has every digit that is known, which for integers is all of them.
  if (error) return answer(value, error, ALL_DIGITS);
  const isWhole = summary.digits || Number.isSafeInteger(value);
  return isWhole ? BigInt(summary.digits ?? value).toLocaleString() : answer(value);
}

/**
 * @param {FieldSummary} summary
 * @param {string} share
 */
function quantileText({ quantiles, errors }, share) {
  const value = quantiles?.[share];
  return value === undefined ? undefined : answer(value, errors?.[share]);
}

/** @param {TaskStatus} status */
export function statisticsSummary({ run, reports, statistics, task }) {
  const [latest, window] = [statistics?.at(-1), task.statistics?.window];
  const sum = task.helper ? "batch" : "cohort";
  return [
    html("h2", {}, `Run ${count(run)}`),
    figures([
      ["Reports", count(reports), "in this run"],
      window ? ["Window", window, "a client counts once in each"] : ["Window", NONE, "a client counts once"],
    ]),
    html("p", { class: "note" }, latest ? `Last ${sum}: ${when(latest.updated)}` : `No ${sum} has reported.`),
  ];
}

/**
 * @param {string} label
 * @param {FieldSummary} summary
 * @returns {Row[]}
 */
function rowsOf(label, summary) {
  const own = summary.elements?.map((element, i) => ({ label: `${label} [${i}]`, summary: element }));
  // In quotation marks, no key can pass for the total.
  const keyed = Object.entries(summary.by ?? {}).flatMap(([key, part]) => rowsOf(`“${key}”`, part));
  return [...(own ?? [{ label, summary }]), ...keyed];
}

/**
 * @param {string} name
 * @param {Row[]} rows
 */
function answers(name, rows) {
  const shares = new Set(rows.flatMap(({ summary }) => Object.keys(summary.quantiles ?? {})));
  /** @type {[string, (summary: FieldSummary) => string | undefined][]} */
  const readers = [];
  for (const operator of OPERATORS) readers.push([operator, (each) => operatorText(each, operator)]);
  for (const share of [...shares].sort())
    readers.push([`quantile ${share}`, (each) => quantileText(each, share)]);
  readers.push(["maximum", (each) => operatorText(each, "maximum")]);
  /** @type {Column<Row>[]} */
  const columns = readers
    .filter(([, read]) => rows.some(({ summary }) => read(summary) !== undefined))
    .map(([title, read]) => ({
      title: title.replace(/./, (letter) => letter.toUpperCase()),
      kind: "number",
      cell: ({ summary }) => read(summary) ?? NONE,
    }));
  if (rows.some(({ summary }) => summary.histogram))
    columns.push({
      title: "Histogram",
      kind: "prose",
      cell: ({ summary }) => summary.histogram && histogram(summary.histogram),
    });
  /** @param {Row} row */
  const strings = ({ summary }) => summary.frequent?.map((each) => `“${each.text}” ${count(each.count)}`);
  if (rows.some(strings))
    columns.push({ title: "Most frequent", kind: "prose", cell: (row) => strings(row)?.join(", ") });
  return table(name, [{ title: "Of", cell: ({ label }) => label }, ...columns], rows.slice(0, MOST_ROWS));
}

/**
 * @param {[string, FieldSummary]} field
 * @param {Results} results
 */
function card([name, field], { noise }) {
  const [rows, { edges }] = [rowsOf(field.by ? "All keys" : "All values", field), field];
  const listing = answers(name, rows);
  const notes = [
    edges && `${count(edges.length - 1)} bins from ${answer(edges[0] ?? 0)} to ${answer(edges.at(-1) ?? 0)}.`,
    listing.textContent.includes(" ± ") && (noise ? NOISED : ROUNDED),
    rows.length > MOST_ROWS && `The API has ${count(rows.length - MOST_ROWS)} more rows.`,
  ].filter(Boolean);
  const note = notes.length > 0 && html("p", { class: "note" }, notes.join(" "));
  return html("section", { class: "card" }, html("h3", {}, name), listing, note);
}

/** @param {TaskStatus} status Only a task with statistics has any windows. */
export function showStatistics({ statistics: windows, task }) {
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
  const [one, several] = task.helper ? ["batch", "batches"] : ["cohort", "cohorts"];
  const notes = [
    `${count(results.clients)} clients in ${count(results.cohorts)} ${results.cohorts > 1 ? several : one}`,
    results.start && `from ${when(results.start)} to ${when(results.end)}`,
    results.noise && `with noise that deviates a count by ${decimal(results.noise)}`,
  ];
  show(
    byId("fields"),
    html("p", { class: "note" }, `${notes.filter(Boolean).join(", ")}.`),
    results.warning && html("p", { class: "note warning" }, `Warning: ${results.warning}.`),
    ...Object.entries(results.fields).map((field) => card(field, results)),
  );
}
