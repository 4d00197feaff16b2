/** Keeps asking the aggregator where a task stands, so that the page knows even while no client trains. */

import { CoveyError, connect, type Client, type Status } from "@covey/sdk";

import { rest } from "./dom.js";
import { fail, notify } from "./notice.js";

/** A task's status, or nothing while the aggregator is out of reach. */
type Listener = (status: Status | undefined) => void;

function explain(status: Status | undefined): string | undefined {
  if (!status) return "The aggregator is out of reach. The page goes on when it is back.";
  if (status.state === "paused") return "The operator has paused the task.";
  if (status.state !== "ended") return undefined;
  return `The task has ended after ${status.round} rounds. Run npm start to begin afresh.`;
}

export class Watcher {
  readonly #closed = new AbortController();
  #client: Promise<Client> | undefined;

  constructor(
    private readonly server: string,
    task: string,
    listener: Listener,
    /** In milliseconds. */
    private readonly interval = 2000,
  ) {
    void this.#watch(task, listener);
  }

  /** A client for what is not training. */
  client(): Promise<Client> {
    return (this.#client ??= connect(this.server, { backend: "cpu" }).catch((error: unknown) => {
      this.#client = undefined;
      throw error;
    }));
  }

  close(): void {
    this.#closed.abort();
    notify(this);
    void this.#client?.then((client) => client.close(), Boolean);
  }

  async #watch(task: string, listener: Listener): Promise<void> {
    const { signal } = this.#closed;
    while (!signal.aborted) {
      let failure: unknown;
      const status = await this.client()
        .then((client) => client.status(task))
        .catch((error: unknown) => void (failure = error));
      if (signal.aborted) return;
      if (status || (failure instanceof CoveyError && failure.code === "network"))
        notify(this, explain(status));
      else fail(this, failure);
      listener(status);
      await rest(this.interval, signal);
    }
  }
}
