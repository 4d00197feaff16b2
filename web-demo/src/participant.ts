/** One client of the federation. All of the demo's training is the call to `client.train` here. */

import { connect, type Client, type Progress } from "@covey/sdk";

import { rest } from "./dom.js";
import { showPreview, valuesShown } from "./masks.js";
import { fail, notify } from "./notice.js";
import { Row } from "./row.js";
import type { Holding, Setting, Task } from "./task.js";

/** Without these rests, in milliseconds, a round would be over before anyone had read it. */
const REST = 1000;
const LONG_REST = 3500;

export type Event =
  | Progress
  | { phase: "dropped"; round: number }
  // A round was committed without this client, though it was there to take part.
  | { phase: "passed-over" }
  | { phase: "idle" };
export type Listener = (from: Participant, event: Event) => void;

export class Participant {
  readonly name: string;
  /** Makes it leave its next round, after the others have come to rely on it. */
  willDropOut = false;
  readonly #row: Row;
  readonly #removed = new AbortController();
  #client: Client | undefined;
  #holding: Holding | undefined;
  #phase: Event["phase"] = "idle";
  #isMember = false;
  /** The newest version that it knows, once it has counted in a round and has not been away since. */
  #version: number | undefined;
  #stop = new AbortController();
  #work = Promise.resolve();

  constructor(
    private readonly setting: Setting,
    private readonly task: Task,
    private readonly index: number,
    private readonly listener: Listener,
  ) {
    this.name = index === 0 ? "You" : `Client ${index + 1}`;
    this.#row = new Row(this.name);
    this.#row.showIdle("Stopped");
  }

  /** Whether it has trained, and waits for its cohort to fill. */
  get isWaiting(): boolean {
    return this.#phase === "waiting";
  }

  /** Whether it is in a sealed cohort, whose other clients rely on it. */
  get isMember(): boolean {
    return this.#isMember;
  }

  /** Takes another client's news of the cohort that both wait for. */
  recount(waiting: Progress): void {
    if (this.isWaiting) this.#row.show(waiting);
  }

  start(): void {
    this.#stop.abort();
    const { signal } = (this.#stop = new AbortController());
    this.#work = this.#work.then(() => this.#takePart(signal));
  }

  stop(): void {
    this.willDropOut = false;
    this.#stop.abort();
  }

  remove(): void {
    this.stop();
    this.#removed.abort();
    this.#row.remove();
    void this.#work.then(() => this.#client?.close());
  }

  /** One round a call, since the visitor may have added a drawing since the last. */
  async #takePart(stopped: AbortSignal): Promise<void> {
    if (stopped.aborted) return;
    this.#row.showIdle("Starting");
    while (!stopped.aborted) {
      const dropout = new AbortController();
      try {
        const reason = await this.#train(AbortSignal.any([stopped, dropout.signal]), this.#watch(dropout));
        if (reason === "task-ended") return this.#idle("Task ended");
        if (reason === "paused") this.#idle("Task paused");
        await rest(REST, stopped);
      } catch (error) {
        if (!stopped.aborted && !dropout.signal.aborted) {
          this.#idle("Failed; retrying");
          fail(this, error);
        }
        await rest(LONG_REST, stopped);
      }
    }
    this.#idle("Stopped");
  }

  async #train(signal: AbortSignal, onProgress: (progress: Progress) => void): Promise<string> {
    const { task, index, setting } = this;
    if (!this.#holding) {
      this.#holding = await task.hold(index, this.#removed.signal);
      this.#row.summary.append(this.#holding.summary);
    }
    // An app has one client for each browser profile. This page stands in for many people.
    this.#client ??= await connect(setting.server, { backend: setting.backend, exclusive: false });
    const preview = index === 0 ? valuesShown(task.tiling) : undefined;
    const options = { signal, preview, ignoreSaveData: true, onProgress };
    return (await this.#client.train(task.name, this.#holding.data, options)).reason;
  }

  #watch(dropout: AbortController): (progress: Progress) => void {
    let round = 0;
    return (progress) => {
      if (this.#removed.signal.aborted) return;
      if (progress.phase === "downloading") round = progress.version + 1;
      if (progress.phase === "uploading" && this.willDropOut) {
        this.willDropOut = false;
        dropout.abort();
        this.#row.showDropout();
        return this.#tell({ phase: "dropped", round });
      }
      if (progress.phase === "uploading" && progress.preview)
        showPreview(this.task.tiling, `in round ${round}`, progress.preview);
      if (progress.phase === "training") notify(this);
      this.#row.show(progress);
      this.#tell(progress);
    };
  }

  #idle(text: string): void {
    notify(this);
    this.#row.showIdle(text);
    this.#tell({ phase: "idle" });
  }

  #tell(event: Event): void {
    const { phase } = event;
    this.#phase = phase;
    if (phase !== "offline") this.#isMember = ["sharing", "uploading", "unmasking"].includes(phase);
    if (["idle", "dropped", "offline"].includes(phase)) this.#version = undefined;
    const wasPassedOver = phase === "downloading" && event.version > (this.#version ?? Infinity);
    if (phase === "committed" || wasPassedOver) this.#version = event.version;
    this.listener(this, event);
    if (wasPassedOver) this.listener(this, { phase: "passed-over" });
  }
}
