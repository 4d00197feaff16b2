/** Scores versions of the shared model as they come, and draws the curve. */

import { Chart, Filler, LineController, LineElement, LinearScale, PointElement, Tooltip } from "chart.js";

import { element, say } from "./dom.js";
import { fail, notify } from "./notice.js";
import type { Scored } from "./task.js";
import type { Watcher } from "./watcher.js";

// These colours read on both the light and the dark page.
const CURVE = "#3580e8";
const DROPOUT = "#e8772e";
Chart.register(Filler, LineController, LineElement, LinearScale, PointElement, Tooltip);
Chart.defaults.color = "#788496";
Chart.defaults.borderColor = "#7884962e";
Chart.defaults.font.family = "system-ui, sans-serif";

interface Score {
  x: number;
  y: number;
}

/** The versions that are scored even if they were made before the tab opened: 0, 1, 2, 4, 8 and so on. */
export function isMilestone(version: number): boolean {
  return (version & (version - 1)) === 0;
}

export class Scores {
  readonly #points: Score[] = [];
  readonly #dropouts = new Set<number>();
  readonly #chart: Chart<"line", Score[]>;
  #latest = 0;
  #work = Promise.resolve();
  #queued = false;
  #closed = false;

  constructor(
    private readonly watcher: Watcher,
    private readonly task: Scored,
    axisTitle = "Round (orange: it survived a dropout)",
  ) {
    this.#chart = this.#drawCurve(axisTitle);
    say("accuracy", "–");
    say("scored", "");
  }

  /** A score that has failed is tried again with the next call. */
  heardOf(version: number): void {
    this.#latest = Math.max(this.#latest, version);
    if (this.#queued) return;
    this.#queued = true;
    this.#work = this.#work
      .then(() => this.#catchUp())
      .then(
        () => notify(this),
        (error: unknown) => void (this.#closed || fail(this, error)),
      );
  }

  markDropout(round: number): void {
    this.#dropouts.add(round);
    this.#chart.update();
  }

  close(): void {
    this.#closed = true;
    this.#chart.destroy();
    this.task.forget();
    notify(this);
  }

  /** The newest comes first. Rounds can come faster than their scores, and some are then skipped. */
  async #catchUp(): Promise<void> {
    this.#queued = false;
    const milestones = [...Array(this.#latest).keys()].filter(isMilestone);
    for (const version of [this.#latest, ...this.#dropouts, ...milestones])
      if (!this.#closed && !this.#points.some(({ x }) => x === version)) await this.#score(version);
  }

  async #score(version: number): Promise<void> {
    const { task } = this;
    const model = await (await this.watcher.client()).model(task.name, { version });
    const accuracy = 100 * (await task.score(model));
    if (this.#closed) return model.dispose();
    task.adopt(model);
    this.#points.push({ x: version, y: accuracy });
    this.#points.sort((a, b) => a.x - b.x);
    this.#chart.update();
    if (version !== this.#points.at(-1)?.x) return;
    say("accuracy", `${accuracy.toFixed(1)}%`);
    say("scored", `of ${task.testSet} right ${version ? `after round ${version}` : "before any training"}`);
  }

  #drawCurve(axisTitle: string): Chart<"line", Score[]> {
    const dropped = ({ raw }: { raw: unknown }) => this.#dropouts.has((raw as Score | undefined)?.x ?? -1);
    return new Chart(element<HTMLCanvasElement>("chart"), {
      type: "line",
      data: {
        datasets: [
          {
            data: this.#points,
            fill: true,
            clip: 8,
            borderColor: CURVE,
            borderWidth: 2.5,
            backgroundColor: `${CURVE}1f`,
            pointBorderWidth: 0,
            pointBackgroundColor: (point) => (dropped(point) ? DROPOUT : CURVE),
            pointRadius: (point) => (dropped(point) ? 6 : 2),
          },
        ],
      },
      options: {
        animation: false,
        maintainAspectRatio: false,
        interaction: { mode: "index", intersect: false },
        scales: {
          x: {
            type: "linear",
            min: 0,
            suggestedMax: 10,
            ticks: { precision: 0 },
            title: { display: true, text: axisTitle },
          },
          y: { min: 0, max: 100, ticks: { stepSize: 25, callback: (value) => `${value}%` } },
        },
      },
    });
  }
}
