/**
 * This tab's clients for one task: the visitor, and stand-ins for the visitors that a round lacks.
 *
 * Tabs know of each other only through the aggregator. Each adds stand-ins when a round stays short, and
 * withdraws one when a round had no need of one of its clients. Together they come to one round's worth
 * of clients, so that every visitor is in every sum.
 */

import type { Status } from "@covey/sdk";

import { element, say } from "./dom.js";
import { Dropout, tell } from "./dropout.js";
import { clearPreview } from "./masks.js";
import { Participant, type Listener } from "./participant.js";
import { Scores } from "./scores.js";
import { ROUND_CLIENTS, type Setting, type Task } from "./task.js";
import { Watcher } from "./watcher.js";

const MOST_CLIENTS = 16;
/** How long a round stays short before it is filled, in milliseconds. Another tab's clients may be resting. */
const PATIENCE = 4000;

export class Federation {
  readonly #clients: Participant[] = [];
  readonly #watcher: Watcher;
  readonly #scores: Scores;
  /** The bounds on this tab's clients, which the visitor moves with Add and Remove. */
  #fewest: number;
  #most: number;
  #status: Status | undefined;
  #dropout: Dropout | undefined;
  #refill: ReturnType<typeof setTimeout> | undefined;
  #missingClients = 0;
  #closed = false;

  constructor(
    private readonly setting: Setting,
    private readonly task: Task,
    private running: boolean,
    unreachable: () => Promise<void>,
  ) {
    this.#most = Math.min(Math.max(1, setting.clients ?? MOST_CLIENTS), MOST_CLIENTS);
    this.#fewest = setting.clients ? this.#most : 1;
    this.#watcher = new Watcher(setting.server, task.name, (status) =>
      status ? this.#follow(status) : void unreachable(),
    );
    this.#scores = new Scores(this.#watcher, task);
    clearPreview();
    tell();
    this.#showControls();
  }

  /** Adds or removes a client at the visitor's wish, which the tab then does not undo. */
  resize(change: 1 | -1): void {
    const count = this.#clients.length + change;
    if (change > 0) [this.#fewest, this.#most] = [count, count < ROUND_CLIENTS ? count : MOST_CLIENTS];
    else [this.#fewest, this.#most] = [1, count];
    this.#setCount(count);
  }

  setRunning(running: boolean): void {
    this.running = running;
    this.#callOffDropout(this.#clients);
    for (const client of this.#clients) client[running ? "start" : "stop"]();
    this.#showControls();
  }

  /** One at a time, which is what a cohort of six is sized for. */
  dropOne(): void {
    const leaver = this.#clients.at(-1);
    if (!leaver || this.#clients.some(({ willDropOut }) => willDropOut)) return;
    leaver.willDropOut = true;
    this.#dropout = undefined;
    tell(`${leaver.name} will leave after sharing secrets.`, "leaving");
  }

  close(): void {
    this.#closed = true;
    clearTimeout(this.#refill);
    for (const client of this.#clients) client.remove();
    this.#scores.close();
    this.#watcher.close();
  }

  #follow(status: Status): void {
    const before = this.#status;
    this.#status = status;
    this.#scores.heardOf(status.version);
    if (status.state === "ended") this.#callOffDropout(this.#clients);
    else if (this.#clients.length === 0 && this.task.hasData())
      // Before the first round there is hardly anyone to wait for.
      this.#setCount(status.round === 0 ? ROUND_CLIENTS : 1);
    else if (before?.state === "ended") this.setRunning(this.running);
    this.#showControls();
  }

  #setCount(wanted: number): void {
    const count = Math.min(Math.max(wanted, this.#fewest), this.#most);
    const leavers = this.#clients.splice(count);
    this.#callOffDropout(leavers);
    for (const client of leavers) client.remove();
    while (this.#clients.length < count) {
      const client = new Participant(this.setting, this.task, this.#clients.length, this.#listen);
      this.#clients.push(client);
      if (this.running) client.start();
    }
    this.#showControls();
  }

  #callOffDropout(clients: Participant[]): void {
    if (clients.some(({ willDropOut }) => willDropOut)) tell();
    for (const client of clients) client.willDropOut = false;
  }

  readonly #listen: Listener = (from, event) => {
    if (this.#closed) return;
    if ("version" in event) this.#scores.heardOf(event.version);
    if (event.phase === "dropped") {
      // Each client reports from its own worker, so word that one has become a member may still be on its way.
      const witnesses = new Set(this.#clients.filter(({ isMember, isWaiting }) => isMember || isWaiting));
      this.#dropout = new Dropout(from.name, event.round, witnesses);
    } else if (this.#dropout?.hear(from, event)) this.#scores.markDropout(this.#dropout.round);

    // A client hears the count when it joins, and seldom afterwards.
    if (event.phase === "waiting") for (const client of this.#clients) client.recount(event);

    const last = this.#clients.at(-1);
    if (event.phase === "passed-over" && !last?.isMember && !last?.willDropOut)
      this.#setCount(this.#clients.length - 1);
    this.#watchMissing(event.phase === "waiting" ? event.needed - event.joined : this.#missingClients);
  };

  /** Fills a round that stays short while all of this tab's clients wait. */
  #watchMissing(empty: number): void {
    const allWait = this.#clients.every(({ isWaiting }) => isWaiting);
    if (!allWait || empty !== this.#missingClients) {
      clearTimeout(this.#refill);
      this.#refill = undefined;
    }
    this.#missingClients = empty;
    if (allWait) this.#refill ??= setTimeout(() => this.#setCount(this.#clients.length + empty), PATIENCE);
  }

  #showControls(): void {
    const count = this.#clients.length;
    const hasEnded = this.#status?.state === "ended";
    const isIdle = hasEnded || count === 0;
    const disabled = {
      stop: hasEnded,
      labels: hasEnded,
      files: hasEnded,
      drop: isIdle || !this.running || this.#status?.state === "paused",
      add: isIdle || count >= MOST_CLIENTS,
      remove: isIdle || count <= 1,
    };
    for (const [id, value] of Object.entries(disabled)) element<HTMLButtonElement>(id).disabled = value;
    say("company", hasEnded ? "The task has ended, so no client trains." : this.#describeCompany());
  }

  #describeCompany(): string {
    if (!this.task.hasData()) return "Use the sample or pick a file, and the clients start.";
    if (this.#most < ROUND_CLIENTS)
      return (
        `You have limited this tab to ${this.#most}. A round waits ten seconds for six clients, and then ` +
        "needs three. Press Add, or open another tab."
      );
    return "A round takes six clients. Stand-ins join if too few come, and give way to other visitors.";
  }
}
