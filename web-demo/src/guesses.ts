/** Shows what the newest version makes of the drawing, and what earlier versions did. */

import type { Model } from "@covey/sdk";

import { element, fail, make, say } from "./dom.js";

interface Guess {
  version: number;
  chances: number[];
  digit: number;
  percent: string;
}

async function guess(model: Model, pixels: Float32Array): Promise<Guess> {
  const logits = [...(await model.predict(pixels))];
  const most = Math.max(...logits);
  const total = logits.reduce((sum, logit) => sum + Math.exp(logit - most), 0);
  return {
    version: model.version ?? 0,
    chances: logits.map((logit) => Math.exp(logit - most) / total),
    digit: logits.indexOf(most),
    percent: `${Math.round(100 / total)}%`,
  };
}

function show(guesses: Guess[]): void {
  const newest = guesses.at(-1);
  say("guess", String(newest?.digit ?? "–"));
  say("confidence", newest ? `is its guess, ${newest.percent} sure` : "");
  element("labels")
    .querySelectorAll("button")
    .forEach((button, digit) => {
      button.style.setProperty("--chance", String(newest?.chances[digit] ?? 0));
      button.classList.toggle("best", digit === newest?.digit);
    });
  const items = guesses.map(({ version, chances, digit, percent }) => {
    const parts = [
      make("small", {}, String(version)),
      make("b", {}, String(digit)),
      make("small", {}, percent),
    ];
    const item = make("li", { title: `After round ${version}: ${digit}, ${percent} sure` }, ...parts);
    item.style.setProperty("--chance", String(chances[digit]));
    return item;
  });
  element("history").replaceChildren(...items);
}

export class Guesses {
  /** The newest version, after a few that lie ever further apart. */
  #models: Model[] = [];
  #work = Promise.resolve();
  #queued = false;

  constructor(private readonly drawing: () => Float32Array | undefined) {}

  /** Takes the model over. One that is not the newest begins the history again. */
  add(model: Model): void {
    const version = (each?: Model) => each?.version ?? -1;
    const [before, last] = [this.#models.at(-2), this.#models.at(-1)];
    const keep = version(model) <= version(last) ? 0 : version(last) < 2 * version(before) ? -1 : Infinity;
    for (const old of this.#models.splice(keep)) old.dispose();
    this.#models.push(model);
    this.refresh();
  }

  /** Strokes come faster than guesses, so at most one refresh waits. */
  refresh(): void {
    if (this.#queued) return;
    this.#queued = true;
    this.#work = this.#work
      .then(async () => {
        this.#queued = false;
        const pixels = this.drawing();
        show(pixels ? await Promise.all(this.#models.map((model) => guess(model, pixels))) : []);
      })
      .catch(fail);
  }
}
