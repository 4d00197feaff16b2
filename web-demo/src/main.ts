/** The demo page. `?clients=N` sets how many clients train on digits, and `?backend=` their back end. */

import { setUpDigits } from "./digits.js";
import { download, element, fail, say } from "./dom.js";
import { Federation } from "./federation.js";
import { setUpPenguins } from "./penguins.js";
import type { Setting, Task } from "./task.js";

async function start(): Promise<void> {
  const query = new URLSearchParams(location.search);
  const { server } = (await (await download("config.json")).json()) as { server: string };
  const setting = { server, backend: query.get("backend") ?? "auto" } as Setting;
  const digits = await setUpDigits(query.has("clients") ? Number(query.get("clients")) : undefined);
  let penguins: Task | undefined;
  let federation: Federation | undefined;
  let running = true;

  const chosen = () => document.querySelector<HTMLInputElement>("[name=task]:checked")?.value;
  async function showTask(): Promise<void> {
    const name = chosen();
    const task = name === "mnist" ? await digits() : penguins;
    if (name !== chosen()) return;
    for (const id of ["mnist", "penguins"]) element(id).hidden = id !== name;
    say("notice", "");
    federation?.close();
    federation = new Federation(setting, task, running);
  }

  element("tasks").onchange = () => showTask().catch(fail);
  setUpPenguins(server, (task) => {
    penguins = task;
    if (chosen() === task.name) showTask().catch(fail);
  });
  element("stop").onclick = () => {
    running = !running;
    say("stop", running ? "Stop" : "Start");
    federation?.setRunning(running);
  };
  element("drop").onclick = () => federation?.dropOne();
  element("add").onclick = () => federation?.add();
  element("remove").onclick = () => federation?.remove();
  await showTask();
}

start().catch(fail);
