/** Scores versions of the shared model on the test set, and draws the curve. */

import type { Client } from "@covey/sdk";
import { Chart, LineController, LineElement, LinearScale, PointElement, Tooltip } from "chart.js";

import type { Digits } from "./mnist.js";

Chart.register(LineController, LineElement, LinearScale, PointElement, Tooltip);
Chart.defaults.color = "#7b8797";
Chart.defaults.borderColor = "#7b879733";

/** The percentage of the test set that this version gets right. */
export async function score(client: Client, task: string, version: number, test: Digits): Promise<number> {
  const model = await client.model(task, { version });
  try {
    const logits = await model.predict(test.x);
    const classes = logits.length / test.y.length;
    const right = test.y.filter((label, row) => {
      const scores = logits.subarray(row * classes, (row + 1) * classes);
      return scores[label] === Math.max(...scores);
    });
    return (100 * right.length) / test.y.length;
  } finally {
    model.dispose();
  }
}

/** Returns the function that adds a point. */
export function drawCurve(canvas: HTMLCanvasElement): (round: number, accuracy: number) => void {
  const points: { x: number; y: number }[] = [];
  const chart = new Chart(canvas, {
    type: "line",
    data: {
      datasets: [{ data: points, borderColor: "#2f7de1", backgroundColor: "#2f7de1", pointRadius: 2 }],
    },
    options: {
      animation: false,
      maintainAspectRatio: false,
      scales: {
        x: {
          type: "linear",
          min: 0,
          suggestedMax: 10,
          ticks: { precision: 0 },
          title: { display: true, text: "Round" },
        },
        y: { min: 0, max: 100, title: { display: true, text: "Test accuracy (%)" } },
      },
    },
  });
  return (x, y) => {
    points.push({ x, y });
    chart.update();
  };
}
