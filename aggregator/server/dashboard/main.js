/** Signs in, picks the view that the address names, and keeps it fresh. */

import { Refused, causeOf, session } from "./api.js";
import { byId, show } from "./dom.js";
import { when } from "./format.js";
import { overview } from "./overview.js";
import { enablePause } from "./pause.js";
import { taskView } from "./task.js";

/** @typedef {import("./dom.js").View} View */

const PERIOD = 1000;
/** After so many milliseconds without an answer, the page says that it waits. */
const PATIENCE = 2000;
const field = /** @type {HTMLInputElement} */ (byId("token"));

/** @type {View | undefined} */
let view;
let timer = 0;
/** Counts refreshes, so that an answer that a later one has overtaken is dropped. */
let turn = 0;
/** @type {string | undefined} When the view was last drawn. */
let drawn;
/** Runs from the first request that is unanswered, however many overtake it. */
let impatience = 0;

/** @param {string} [id] */
function reveal(id) {
  const appears = id && byId(id).hidden;
  for (const each of ["sign-in", "overview", "task"]) byId(each).hidden = each !== id;
  byId("sign-out").hidden = id === "sign-in";
  if (appears) (id === "sign-in" ? field : byId(id).querySelector("h1"))?.focus({ preventScroll: true });
}

/** @param {unknown} error */
function report(error) {
  const refused = error instanceof Refused;
  if (refused && error.status === 401) {
    session.close();
    navigate();
  }
  if (refused && error.status === 404) reveal();
  const cause = causeOf(error);
  const text = refused ? `The aggregator refused: ${cause}.` : `No news from the aggregator (${cause}).`;
  show(byId("problem"), text);
}

function startWaiting() {
  impatience ||= setTimeout(() => {
    const age = drawn ? ` What you see is from ${when(drawn)}.` : "";
    show(byId("waiting"), `Waiting for the aggregator…${age}`);
  }, PATIENCE);
}

function stopWaiting() {
  clearTimeout(impatience);
  impatience = 0;
  show(byId("waiting"));
}

async function refresh() {
  clearTimeout(timer);
  const [mine, shown] = [++turn, view];
  if (!shown || document.hidden) return stopWaiting();
  startWaiting();
  try {
    const draw = await shown.load();
    if (mine !== turn) return;
    draw();
    drawn = new Date().toISOString();
    reveal(shown.id);
    show(byId("problem"));
  } catch (error) {
    if (mine === turn) report(error);
  }
  if (mine !== turn) return;
  stopWaiting();
  timer = setTimeout(refresh, PERIOD);
}

const chosenTask = () => new URLSearchParams(location.hash.slice(1)).get("task");

function navigate() {
  const name = chosenTask();
  drawn = undefined;
  stopWaiting();
  view = session.isOpen() ? (name ? taskView(name) : overview) : undefined;
  document.title = `${view?.title ?? "Sign in"} · Covey`;
  reveal(view ? undefined : "sign-in");
  void refresh();
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  session.open(field.value.trim());
  field.value = "";
  navigate();
});
byId("sign-out").addEventListener("click", () => {
  session.close();
  // A new page holds none of the data.
  location.reload();
});
enablePause(refresh);
for (const id of ["span", "window"]) byId(id).addEventListener("change", refresh);
document.addEventListener("visibilitychange", refresh);
addEventListener("hashchange", navigate);
navigate();
