/** A task's state, and the button that pauses or resumes it. */

import { Refused, call, causeOf } from "./api.js";
import { badge, byId, show } from "./dom.js";

/** @import { Summary } from "./openapi.js" */

const ACTIONS = {
  pause: { label: "Pause", waiting: "Pausing…", gives: "paused" },
  resume: { label: "Resume", waiting: "Resuming…", gives: "running" },
};
/** @typedef {keyof typeof ACTIONS} Action */

/** @type {Map<string, { action: Action, failure?: string }>} By task: what is under way, or has failed. */
const attempts = new Map();
/** @type {Summary | undefined} */
let shown;

const button = byId("pause");

/** @param {Summary} task */
const offered = ({ state }) => (state === "paused" ? "resume" : "pause");

/** @param {Summary} task */
export function showState(task) {
  shown = task;
  let attempt = attempts.get(task.name);
  // A request whose reply was lost may have been carried out, and so may another operator's.
  if (attempt?.failure && task.state === ACTIONS[attempt.action].gives) {
    attempts.delete(task.name);
    attempt = undefined;
  }
  const pending = attempt && !attempt.failure ? ACTIONS[attempt.action] : undefined;
  // A button that is truly disabled would lose the focus.
  button.ariaDisabled = String(Boolean(pending));
  button.classList.toggle("primary", task.state === "paused");
  button.hidden = task.state === "ended";
  show(button, pending?.waiting ?? ACTIONS[offered(task)].label);
  show(byId("state"), badge(task.state));
  show(byId("failed"), attempt?.failure);
}

/** @param {Summary} task */
async function toggle(task) {
  const action = offered(task);
  attempts.set(task.name, { action });
  showState(task);
  try {
    /** @type {Summary} */
    const changed = await call("POST", `tasks/${encodeURIComponent(task.name)}/${action}`);
    attempts.delete(task.name);
    if (shown?.name === task.name) shown = changed;
  } catch (error) {
    const outcome = error instanceof Refused ? "failed" : "got no answer";
    attempts.set(task.name, { action, failure: `The request to ${action} ${outcome}: ${causeOf(error)}.` });
  }
  if (shown) showState(shown);
}

/** @param {() => void} refresh Is called once the aggregator has answered, or has failed to. */
export function enablePause(refresh) {
  // The reply can turn Pause into Resume within a double click, or while Enter is held.
  button.addEventListener(
    "keydown",
    (event) => event.repeat && event.key === "Enter" && event.preventDefault(),
  );
  button.addEventListener("click", ({ detail: clicks }) => {
    if (shown && clicks < 2 && button.ariaDisabled !== "true") void toggle(shown).then(refresh);
  });
}
