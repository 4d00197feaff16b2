/** The demo page. `?clients=N` sets how many clients the tab runs, and `?backend=` their back end. */

import { connect } from "@covey/sdk";

import { SLICE_LOCK, fetchDigits } from "./mnist.js";
import { participate, type Setting } from "./participant.js";
import { drawCurve, score } from "./scores.js";

/** The task's `round.clients`, so that one tab alone fills a round. */
const CLIENTS = 5;
const MOST_CLIENTS = 16;

function element<T extends HTMLElement>(id: string): T {
  return document.getElementById(id) as T;
}

function notify(text: string): void {
  Object.assign(element("notice"), { textContent: text, hidden: false });
}

function fail(error: unknown): void {
  notify(`Something went wrong: ${error instanceof Error ? error.message : String(error)}`);
}

/** Returns the function to call with each version that the page hears of. */
async function followModel({ server, task }: Setting): Promise<(version: number) => void> {
  const [client, test] = await Promise.all([connect(server), fetchDigits("test")]);
  const addPoint = drawCurve(element("chart"));
  let [scored, latest] = [-1, 0];
  let work = Promise.resolve();

  async function catchUp(): Promise<void> {
    while (scored < latest) {
      // Rounds can come faster than their scores, and a tab can open late. It then skips some.
      const version = scored + 1 + Math.floor(Math.min(scored + 1, latest - scored - 1) / 4);
      const accuracy = await score(client, task, version, test);
      addPoint(version, accuracy);
      element("accuracy").textContent = `${accuracy.toFixed(1)}%`;
      element("round").textContent = String(version);
      scored = version;
    }
  }

  const onVersion = (version: number) => {
    latest = Math.max(latest, version);
    work = work.then(catchUp).catch(fail);
  };
  onVersion(0);
  return onVersion;
}

/** The first tab fills a round by itself, and each later one brings one client. */
async function usualClients(): Promise<number> {
  const { held = [] } = await navigator.locks.query();
  return Math.max(1, CLIENTS - held.filter(({ name }) => name?.startsWith(SLICE_LOCK)).length);
}

async function start(): Promise<void> {
  const query = new URLSearchParams(location.search);
  const config = (await (await fetch("config.json")).json()) as Pick<Setting, "server" | "slices">;
  const setting = { ...config, task: "mnist", backend: query.get("backend") ?? "auto" } as Setting;
  const onVersion = await followModel(setting);
  const running: { row: HTMLElement; stop: AbortController }[] = [];

  function add(): void {
    if (running.length >= MOST_CLIENTS) return;
    const [row, stop] = [element<HTMLTableSectionElement>("clients").insertRow(), new AbortController()];
    running.push({ row, stop });
    participate(setting, row, stop.signal, onVersion).then(
      ({ version }) =>
        notify(`The task has ended after ${version} rounds. Run npm start again to begin afresh.`),
      (error: unknown) => stop.signal.aborted || fail(error),
    );
  }

  element("add").onclick = add;
  element("remove").onclick = () => {
    const last = running.pop();
    last?.stop.abort();
    last?.row.remove();
  };
  const clients = Number(query.get("clients") ?? (await usualClients()));
  for (let i = 0; i < Math.min(clients, MOST_CLIENTS); i++) add();
}

start().catch(fail);
