/** The form in which the visitor measures a penguin, and the newest version's answer. */

import type { Model } from "@covey/sdk";

import { describe, element, say } from "./dom.js";
import { guess } from "./guesses.js";

export class Answer {
  readonly #form = element<HTMLFormElement>("penguin");
  #model: Model | undefined;
  #questions = 0;

  constructor() {
    this.#form.oninput = () => void this.#refresh();
    this.#form.onsubmit = (event) => event.preventDefault();
  }

  /** Takes the model over, and keeps it if it is the newest. */
  adopt(model: Model): void {
    if ((model.version ?? 0) < (this.#model?.version ?? 0)) model.dispose();
    else this.#use(model);
  }

  forget(): void {
    this.#use(undefined);
  }

  #use(model: Model | undefined): void {
    this.#model?.dispose();
    this.#model = model;
    void this.#refresh();
  }

  async #refresh(): Promise<void> {
    const question = ++this.#questions;
    const [species, sureness] = await this.#ask().catch((error: unknown) => ["–", describe(error)] as const);
    if (question !== this.#questions) return;
    say("species", species);
    say("sureness", sureness);
  }

  async #ask(): Promise<[string, string]> {
    const model = this.#model;
    if (!this.#form.checkValidity()) return ["–", "Give four measurements above 0."];
    if (!model) return ["–", ""];
    const cells = [...this.#form.querySelectorAll("input")].map(
      ({ name, valueAsNumber }) => [name, valueAsNumber] as const,
    );
    const { best, percent, version } = await guess(model, { rows: [Object.fromEntries(cells)] });
    const sureness =
      version === 0 ? "is a blind guess: the model is untrained" : `${percent} sure after round ${version}`;
    return [model.classes?.[best] ?? "–", sureness];
  }
}
