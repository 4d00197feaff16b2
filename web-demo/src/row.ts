/** A client's row in the table. */

import type { Progress } from "@covey/sdk";

import { element, make } from "./dom.js";

const STEPS = ["training", "waiting", "sharing", "uploading", "unmasking", "committed"];
const SPEED = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 });

function describe(progress: Progress): string {
  switch (progress.phase) {
    case "downloading":
      return "Getting the model";
    case "training":
      return "Training";
    case "waiting":
      return `Waiting: ${progress.joined} of ${progress.needed}`;
    case "sharing":
      return "Sharing its secrets";
    case "uploading":
      return "Uploading, masked";
    case "unmasking":
      return "Unmasking the sum";
    case "committed":
      return `Counted in round ${progress.version}`;
    case "missed":
      return "Missed a round";
    case "offline":
      return "No server; retrying";
    default:
      return "Waiting for a place";
  }
}

export class Row {
  readonly summary = make("td", { className: "data" });
  readonly #track = STEPS.map((title) => make("i", { title }));
  readonly #text = make("span");
  readonly #speed = make("span", {}, "–");
  readonly #backend = make("small");
  readonly #rounds = make("td", { className: "rounds" }, "0");
  readonly #row = make("tr");

  constructor(name: string) {
    const track = make("div", { className: "track", ariaHidden: "true" }, ...this.#track);
    this.#row.append(
      make("th", { scope: "row" }, name),
      this.summary,
      make("td", { className: "step" }, this.#text, track),
      make("td", { className: "speed" }, this.#speed, " ", this.#backend),
      this.#rounds,
    );
    element("clients").append(this.#row);
  }

  show(progress: Progress): void {
    this.#set(describe(progress), STEPS.indexOf(progress.phase) + 1, progress.phase);
    if (progress.phase === "committed")
      this.#rounds.textContent = String(Number(this.#rounds.textContent) + 1);
    if (progress.phase !== "training") return;
    this.#backend.textContent = progress.backend === "cpu" ? "CPU" : "WebGPU";
    if (progress.step > 0) this.#speed.textContent = SPEED.format(progress.examplesPerSecond);
  }

  showDropout(): void {
    this.#set("Dropped out", STEPS.indexOf("uploading"), "dropped");
  }

  showIdle(text: string): void {
    this.#set(text, 0, "idle");
    this.#speed.textContent = "–";
  }

  remove(): void {
    this.#row.remove();
  }

  #set(text: string, stepsDone: number, state: string): void {
    this.#text.textContent = text;
    this.#row.dataset.state = state;
    this.#track.forEach((step, i) => step.classList.toggle("done", i < stepsDone));
  }
}
