/** This tab's clients for one task, and the story of a dropout. */

import { element, say } from "./dom.js";
import { clearPreview } from "./masks.js";
import { Participant, type Listener } from "./participant.js";
import { Scores } from "./scores.js";
import type { Setting, Task } from "./task.js";

interface Dropout {
  leaver: Participant;
  round: number;
  /** This tab's clients that were counted in that round. */
  survivors: number;
}

function tell(
  text = "A round of six can lose one client, even in the middle of the protocol.",
  state = "",
): void {
  say("dropout", text);
  element("dropout").className = state;
}

export class Federation {
  readonly #clients: Participant[] = [];
  readonly #scores: Scores;
  /** The clients that are in a sealed cohort. When one of them misses a round, the cohort has failed. */
  readonly #seated = new Set<Participant>();
  #dropout: Dropout | undefined;

  /** With no task, as before a file is picked, the cards are empty. */
  constructor(
    private readonly setting: Setting,
    private readonly task: Task | undefined,
    private running: boolean,
  ) {
    this.#scores = new Scores(setting, task);
    clearPreview();
    tell(task ? undefined : "Use the sample or pick a file, and the clients start.");
    for (let i = 0; task && i < Math.min(task.clients, task.mostClients); i++) this.add();
  }

  add(): void {
    if (!this.task) return;
    if (this.#clients.length >= this.task.mostClients)
      return tell(`A tab runs at most ${this.task.mostClients} clients of this task.`);
    const client = new Participant(this.setting, this.task, this.#clients.length, this.#listen);
    this.#clients.push(client);
    if (this.running) client.start();
  }

  remove(): void {
    if (this.#clients.at(-1)?.willDropOut) tell();
    this.#clients.pop()?.remove();
  }

  setRunning(running: boolean): void {
    this.running = running;
    if (this.#clients.some(({ willDropOut }) => willDropOut)) tell();
    for (const client of this.#clients) client[running ? "start" : "stop"]();
  }

  /** One at a time, which is what a cohort of six is sized for. */
  dropOne(): void {
    const leaver = this.#clients.at(-1);
    if (!leaver) return;
    if (!this.running) return tell("Start the clients first.");
    leaver.willDropOut = true;
    tell(`${leaver.name} will leave once it has shared its secrets.`, "leaving");
  }

  close(): void {
    while (this.#clients.length > 0) this.remove();
    this.#scores.close();
  }

  readonly #listen: Listener = (from, event) => {
    if (event.phase === "sharing") this.#seated.add(from);
    if (event.phase === "queued") this.#seated.delete(from);
    if ("version" in event) this.#scores.heardOf(event.version);
    if (event.phase === "ended")
      say("notice", `The task has ended after ${event.version} rounds. Run npm start to begin afresh.`);
    if (event.phase === "dropped") {
      this.#dropout = { leaver: from, round: event.round, survivors: 0 };
      return tell(
        `${from.name} left round ${event.round} after sharing secrets, before uploading.`,
        "leaving",
      );
    }
    const dropout = this.#dropout;
    if (!dropout || dropout.leaver.willDropOut) return;
    if (event.phase === "missed" && this.#seated.has(from) && dropout.survivors === 0) {
      this.#dropout = undefined;
      tell(`Round ${dropout.round} starts again: ${event.cause}`, "leaving");
    } else if (event.phase === "committed" && event.version === dropout.round && from !== dropout.leaver) {
      this.#scores.markDropout(dropout.round);
      tell(
        `Round ${dropout.round} survived. ${dropout.leaver.name} left before uploading, so the others ` +
          `helped the server cancel its masks. Counted from this tab: ${++dropout.survivors}.`,
        "survived",
      );
    }
  };
}
