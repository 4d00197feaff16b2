/** One task: where it stands, its open round, and its history. */

import { showCurves } from "./curves.js";
import { byId, figures, html, progress, show } from "./dom.js";
import { count, decimal, percent, when } from "./format.js";
import { History } from "./history.js";
import { openRound } from "./open-round.js";
import { showState } from "./pause.js";
import { showStatistics, statisticsSummary } from "./statistics.js";
import { showTables } from "./tables.js";

/** @import { Spent, TaskStatus, Version } from "./openapi.js" */

/** @param {number | null | undefined} limit */
const outOf = (limit) => (typeof limit === "number" ? `of ${decimal(limit)}` : "no limit");

/**
 * @param {TaskStatus} status
 * @param {Version[]} versions
 */
function summary({ run, round, rounds, version, published, last, task }, versions) {
  const tested = versions.findLast((each) => typeof each.test_accuracy === "number")?.test_accuracy;
  const accuracy = tested ?? last?.accuracy;
  return [
    html("h2", {}, `Run ${count(run)}`),
    figures([
      ["Rounds", count(round), typeof rounds === "number" ? `of ${count(rounds)}` : "until paused"],
      [
        "Version",
        count(version),
        typeof published === "number" ? `${count(published)} is published` : "none published",
      ],
      typeof accuracy === "number"
        ? ["Accuracy", percent(accuracy), typeof tested === "number" ? "on the test set" : "in training"]
        : ["Loss", decimal(last?.loss), task.privacy ? "kept private" : "in training"],
    ]),
    progress("Rounds committed", round, rounds),
    html("p", { class: "note" }, last ? `Last commit: ${when(last.time)}` : "No round has committed yet."),
  ];
}

/** @param {Spent} privacy */
function ledger({ epsilon, max_epsilon, delta, participations, max_participations, unnoised_cohorts }) {
  const unbounded = `${count(unnoised_cohorts)} sums had no noise, so ε has no bound.`;
  return [
    html("h2", {}, "Privacy ledger"),
    figures([
      ["ε spent", decimal(epsilon ?? Infinity), outOf(max_epsilon)],
      ["δ", decimal(delta)],
      ["Participations", count(participations), outOf(max_participations)],
    ]),
    progress("Privacy spent", epsilon, max_epsilon),
    unnoised_cohorts
      ? html("p", { class: "note warning" }, unbounded)
      : html("p", { class: "note" }, "The most that any one client has spent."),
  ];
}

/** @param {TaskStatus} status */
function storageFaults({ damage = [], mismatch }) {
  return [
    mismatch && html("p", {}, `Warning: ${mismatch}.`),
    damage.length > 0 && html("h2", {}, "Damaged or lost"),
    damage.length > 0 && html("ul", {}, ...damage.map((text) => html("li", {}, text))),
  ];
}

/**
 * @param {string} name
 * @returns {import("./dom.js").View}
 */
export function taskView(name) {
  const history = new History(name);
  async function load() {
    const { status, rounds, versions, evaluations } = await history.update();
    return () => {
      show(byId("name"), name);
      showState(status);
      show(byId("storage"), ...storageFaults(status));
      show(byId("summary"), ...(status.statistics ? statisticsSummary(status) : summary(status, versions)));
      show(byId("live"), ...openRound(status));
      show(byId("privacy"), ...(status.privacy ? ledger(status.privacy) : []));
      showStatistics(status);
      for (const id of ["history", "charts"]) byId(id).hidden = Boolean(status.statistics);
      showCurves(rounds, versions, evaluations, Boolean(status.task.helper));
      showTables(status, rounds);
      show(byId("settings"), JSON.stringify(status.task, null, 2));
    };
  }
  return { id: "task", title: name, load };
}
