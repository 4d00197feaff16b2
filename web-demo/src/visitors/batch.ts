/** Shows the open batch as a square for each report that it needs. */

import type { Status } from "@covey/sdk";

import { element, make, say } from "../dom.js";

function news({ round, batch, helper }: Status): string {
  if (helper && helper !== "ready") return "The helper does not answer. The reports wait for it.";
  if (batch && batch.reports >= batch.needed)
    return "The batch is full, and the helper is releasing its sum.";
  if (round === 0) return "Nobody sees a sum until the batch is full.";
  return `The helper released batch ${round}, and its noised sum made a new model.`;
}

export function showBatch(status: Status): void {
  element("released").className = status.round > 0 && status.helper === "ready" ? "good" : "";
  // A screen reader would repeat a text that is set again.
  if (element("released").textContent !== news(status)) say("released", news(status));
  if (!status.batch) return;
  const { reports, needed } = status.batch;
  const squares = element("batch");
  if (squares.childElementCount !== needed)
    squares.replaceChildren(...Array.from({ length: needed }, () => make("i")));
  [...squares.children].forEach((square, i) => square.classList.toggle("stored", i < reports));
  say("reports", String(Math.min(reports, needed)));
  say("needed", `of ${needed} reports`);
}
