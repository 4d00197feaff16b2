/** One client of the federation. All of the demo's training is the call to `client.train` here. */

import { connect, type Client, type Progress } from "@covey/sdk";

import { fail } from "./dom.js";
import { showPreview, valuesShown } from "./masks.js";
import { Row } from "./row.js";
import type { Holding, Setting, Task } from "./task.js";

/** Without these rests, in milliseconds, a round would be over before anyone had read it. */
const REST = 1000;
const REST_AFTER_DROPOUT = 3500;

type Event = Progress | { phase: "dropped"; round: number } | { phase: "ended"; version: number };
export type Listener = (from: Participant, event: Event) => void;

export class Participant {
  readonly name: string;
  /** Makes it leave its next round, after the others have come to rely on it. */
  willDropOut = false;
  readonly #row: Row;
  readonly #removed = new AbortController();
  readonly #ready: Promise<[Client, Holding]>;
  #stop = new AbortController();
  #work = Promise.resolve();

  constructor(
    { server, backend }: Setting,
    private readonly task: Task,
    private readonly index: number,
    private readonly listener: Listener,
  ) {
    this.name = index === 0 ? "You" : `Client ${index + 1}`;
    this.#row = new Row(this.name);
    this.#row.showStop();
    // An app has one client for each browser profile. This page stands in for many people.
    const client = connect(server, { backend, exclusive: false });
    this.#ready = Promise.all([client, task.hold(index, this.#removed.signal)]);
    this.#ready.then(([, { summary }]) => this.#row.summary.append(summary), fail);
  }

  start(): void {
    const { signal } = (this.#stop = new AbortController());
    this.#work = this.#work
      .then(() => this.#takePart(signal))
      .catch((error: unknown) => signal.aborted || fail(error))
      .then(() => this.#row.showStop());
  }

  stop(): void {
    this.willDropOut = false;
    this.#stop.abort();
  }

  remove(): void {
    this.stop();
    this.#removed.abort();
    this.#row.remove();
    this.#ready.then(([client]) => client.close()).catch(fail);
  }

  async #takePart(stopped: AbortSignal): Promise<void> {
    const [client, { data }] = await this.#ready;
    const preview = this.index === 0 ? valuesShown(this.task.tiling) : undefined;
    // One round a call, since the visitor may have added a drawing since the last.
    while (!stopped.aborted) {
      const dropout = new AbortController();
      const signal = AbortSignal.any([stopped, dropout.signal]);
      try {
        const options = { signal, preview, ignoreSaveData: true, onProgress: this.#watch(dropout) };
        const { reason, version } = await client.train(this.task.name, data, options);
        if (reason === "task-ended") return this.listener(this, { phase: "ended", version });
      } catch (error) {
        if (!dropout.signal.aborted) throw error;
      }
      await rest(dropout.signal.aborted ? REST_AFTER_DROPOUT : REST, stopped);
    }
  }

  #watch(dropout: AbortController): (progress: Progress) => void {
    let round = 0;
    return (progress) => {
      if (progress.phase === "downloading") round = progress.version + 1;
      if (progress.phase === "uploading" && this.willDropOut) {
        this.willDropOut = false;
        dropout.abort();
        this.#row.showDropout();
        return this.listener(this, { phase: "dropped", round });
      }
      if (progress.phase === "uploading" && progress.preview)
        showPreview(this.task.tiling, round, progress.preview);
      this.#row.show(progress);
      this.listener(this, progress);
    };
  }
}

function rest(milliseconds: number, stopped: AbortSignal): Promise<unknown> {
  return new Promise((resolve) => {
    if (stopped.aborted) return resolve(undefined);
    stopped.onabort = resolve;
    setTimeout(resolve, milliseconds);
  });
}
