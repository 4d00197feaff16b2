/** Shows what the newest version makes of the drawing, and what earlier versions did. */

import type { Model } from "@covey/sdk";

import { element, make, say } from "./dom.js";
import { fail, notify } from "./notice.js";
import { isMilestone } from "./scores.js";

interface Guess {
  version: number;
  chances: number[];
  best: number;
  percent: string;
}

/** The class that a model gives to one row. */
export async function guess(model: Model, row: Parameters<Model["predict"]>[0]): Promise<Guess> {
  const logits = [...(await model.predict(row))];
  const most = Math.max(...logits);
  const total = logits.reduce((sum, logit) => sum + Math.exp(logit - most), 0);
  return {
    version: model.version ?? 0,
    chances: logits.map((logit) => Math.exp(logit - most) / total),
    best: logits.indexOf(most),
    percent: `${Math.round(100 / total)}%`,
  };
}

function show(guesses: Guess[]): void {
  const newest = guesses.at(-1);
  say("guess", String(newest?.best ?? "–"));
  say("confidence", newest ? `is its guess, ${newest.percent} sure` : "");
  element("labels")
    .querySelectorAll("button")
    .forEach((button, digit) => {
      button.style.setProperty("--chance", String(newest?.chances[digit] ?? 0));
      button.classList.toggle("best", digit === newest?.best);
    });
  const items = guesses.map(({ version, chances, best, percent }) => {
    const parts = [
      make("small", {}, String(version)),
      make("b", {}, String(best)),
      make("small", {}, percent),
    ];
    const item = make("li", { title: `After round ${version}: ${best}, ${percent} sure` }, ...parts);
    item.style.setProperty("--chance", String(chances[best]));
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

  /** Takes the model over. */
  adopt(model: Model): void {
    const all = [...this.#models, model].sort((a, b) => (a.version ?? 0) - (b.version ?? 0));
    this.#keep(all, (each) => each === all.at(-1) || isMilestone(each.version ?? 0));
  }

  forget(): void {
    this.#keep(this.#models, () => false);
  }

  #keep(models: Model[], isKept: (model: Model) => boolean): void {
    this.#models = models.filter(isKept);
    for (const model of models) if (!isKept(model)) model.dispose();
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
        notify(this);
      })
      .catch((error: unknown) => fail(this, error));
  }
}
