/** Scores versions of the shared model as they come, and draws the curve. */

import { connect, type Client } from "@covey/sdk";
import { Chart, Filler, LineController, LineElement, LinearScale, PointElement, Tooltip } from "chart.js";

import { element, fail, say } from "./dom.js";
import type { Setting, Task } from "./task.js";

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

export class Scores {
  readonly #points: Score[] = [];
  readonly #dropouts = new Set<number>();
  readonly #chart = this.#drawCurve();
  #client: Promise<Client> | undefined;
  #latest = 0;
  #work = Promise.resolve();
  #closed = false;

  constructor(
    private readonly setting: Setting,
    private readonly task: Task | undefined,
  ) {
    say("accuracy", "–");
    say("scored", "");
    this.heardOf(0);
  }

  heardOf(version: number): void {
    this.#latest = Math.max(this.#latest, version);
    this.#work = this.#work.then(() => this.#catchUp()).catch(fail);
  }

  markDropout(round: number): void {
    this.#dropouts.add(round);
  }

  close(): void {
    this.#closed = true;
    this.#chart.destroy();
    void this.#work.then(async () => (await this.#client)?.close());
  }

  async #catchUp(): Promise<void> {
    const { task } = this;
    for (let next; task && !this.#closed && (next = (this.#points.at(-1)?.x ?? -1) + 1) <= this.#latest;) {
      // Rounds can come faster than their scores, and a tab can open late. It then skips some.
      const version = next + Math.floor(Math.min(next, this.#latest - next) / 4);
      const client = await (this.#client ??= connect(this.setting.server, { backend: "cpu" }));
      const accuracy = 100 * (await task.score(await client.model(task.name, { version })));
      if (this.#closed) return;
      this.#points.push({ x: version, y: accuracy });
      this.#chart.update();
      say("accuracy", `${accuracy.toFixed(1)}%`);
      say("scored", `of ${task.testSet} right after round ${version}`);
    }
  }

  #drawCurve(): Chart<"line", Score[]> {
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
            title: { display: true, text: "Round (orange: it survived a dropout)" },
          },
          y: { min: 0, max: 100, ticks: { stepSize: 25, callback: (value) => `${value}%` } },
        },
      },
    });
  }
}
