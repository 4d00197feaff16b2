/** The round that is open: the clients that gather for a cohort, or the reports that fill a batch. */

import { badge, figures, html, progress } from "./dom.js";
import { count } from "./format.js";

/** @import { BatchProgress, TaskStatus } from "./openapi.js" */

const EMBEDDED = "The helper runs inside the aggregator, so it does not protect clients from the operator.";
const HALTED = {
  away: "Stored reports wait for the helper",
  refusing: "The helper opens no batch on this task's terms",
};

/**
 * @param {string} text
 * @param {boolean} [isWarning]
 */
const note = (text, isWarning) => html("p", { class: isWarning ? "note warning" : "note" }, text);

/**
 * @param {TaskStatus} status
 * @param {string} verb
 * @param {string} members
 */
function rule({ state, task }, verb, members) {
  if (state === "paused") return note("No client is admitted while it is paused.");
  const { clients, min_clients } = task.round ?? {};
  const fewer = min_clients === clients ? "" : `, or with ${count(min_clients)} at its deadline`;
  return note(`It ${verb} with ${count(clients)} ${members}${fewer}.`);
}

/** @param {TaskStatus} status */
function cohort(status) {
  const { queued, admitted, joined, diverged, task, statistics } = status;
  return [
    figures([
      !statistics && ["Queued", count(queued), "for a place"],
      ["Admitted", count(admitted), "with a place"],
      ["Joined", count(joined), `of ${count(task.round?.clients)}`],
      diverged > 0 && ["Diverged", count(diverged), "to NaN or infinity"],
    ]),
    progress("Clients joined", joined, task.round?.clients),
    rule(status, "seals", "clients"),
  ];
}

/**
 * @param {TaskStatus} status
 * @param {BatchProgress} progress
 */
function batch(status, { reports, needed, waiting, evaluating, helper, problem }) {
  const [isOpen, url] = [status.state !== "ended", status.task.helper?.url];
  const others = waiting - reports - (evaluating?.reports ?? 0);
  const scoring = evaluating && `Version ${count(evaluating.version)} has ${count(evaluating.reports)} of`;
  return [
    figures([
      isOpen && ["Reports", count(reports), `of ${count(needed)}`],
      others > 0 && ["Waiting", count(others), "in other batches"],
      status.diverged > 0 && ["Diverged", count(status.diverged), "to NaN or infinity"],
      ["Helper", badge(helper), url ? new URL(url).host : "embedded"],
    ]),
    isOpen && progress("Reports stored", reports, needed),
    isOpen && rule(status, "closes", "reports"),
    evaluating && note(`${scoring} the ${count(evaluating.needed)} reports that its evaluation needs.`),
    helper !== "ready" && note(HALTED[helper] + (problem ? `: ${problem}` : "."), true),
    !url && note(EMBEDDED),
  ];
}

/** @param {TaskStatus} status */
export function openRound(status) {
  const { state, round, next_task, failures, last, statistics } = status;
  const ofBatch = status.batch ? batch(status, status.batch) : undefined;
  if (state === "ended") {
    return [html("h2", {}, "No open round"), note("The task has run its rounds."), ...(ofBatch ?? [])];
  }
  const failure = failures.findLast(({ kind }) => kind !== "evaluate");
  const failing = failure && failure.time > (last?.time ?? statistics?.at(-1)?.updated ?? "");
  const next = status.task.helper ? "Next batch" : "Next cohort";
  return [
    html("h2", {}, statistics ? next : `Round ${count(round + 1)}`),
    ...(status.task.helper ? (ofBatch ?? []) : cohort(status)),
    next_task && note("New settings wait for this round to end."),
    failing && !status.batch?.problem && note(`The last attempt failed: ${failure.cause}`, true),
  ];
}
