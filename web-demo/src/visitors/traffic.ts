/** Brings visitors to the site, each after the one before has gone. */

import { rest } from "../dom.js";
import { SLICES, fetchDigits, type Digit } from "../mnist.js";
import { fail, notify } from "../notice.js";
import { DIGITS_EACH } from "./task.js";
import { visit, type Site } from "./visit.js";

/** In milliseconds, after a visit that added nothing. */
const REST = 2000;

export class Traffic {
  #slice = Math.floor(Math.random() * SLICES);
  #digits: Digit[] = [];
  #visitors = 0;
  #stop = new AbortController();
  #work = Promise.resolve();

  constructor(private readonly site: Site) {}

  start(): void {
    this.stop();
    const { signal } = (this.#stop = new AbortController());
    this.#work = this.#work.then(() => this.#run(signal));
  }

  stop(): void {
    this.#stop.abort();
    notify(this);
  }

  async #run(stopped: AbortSignal): Promise<void> {
    while (!stopped.aborted) {
      try {
        const digits = await this.#nextDigits();
        const reason = await visit(this.site, ++this.#visitors, digits, stopped);
        notify(this);
        if (reason === "task-ended") return;
        if (reason === "done") continue;
      } catch (error) {
        if (!stopped.aborted) fail(this, error);
      }
      await rest(REST, stopped);
    }
  }

  /** No two of a tab's visitors have the same digit: the task ends before the data does. */
  async #nextDigits(): Promise<Digit[]> {
    if (this.#digits.length < DIGITS_EACH) {
      this.#slice = (this.#slice + 1) % SLICES;
      this.#digits = await fetchDigits(this.#slice);
    }
    return this.#digits.splice(0, DIGITS_EACH);
  }
}
