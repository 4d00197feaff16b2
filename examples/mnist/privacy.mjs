/** Accuracy against epsilon at 1,000 clients: makes the table and the plot of docs/learning-results.md. */

import { savePlot, simulate } from "./runs.mjs";

const EPSILONS = [0.25, 0.5, 2];

/** Clients that may drop out need many neighbours, which makes a run far slower. */
const LINES = [
  { label: "Central", mechanism: "central", dropout: 0, seeds: 12 },
  { label: "Distributed, the same total noise", mechanism: "distributed", dropout: 0, seeds: 12 },
  { label: "Distributed, allowing for 30% dropouts", mechanism: "distributed", dropout: 0.3, seeds: 3 },
];

const series = LINES.map(({ label, mechanism, dropout, seeds }) => {
  const runs = EPSILONS.map((epsilon) => {
    const more = `mechanism = "${mechanism}"\nepsilon = ${epsilon}\n[secure]\nmax_dropout = ${dropout}\nmax_collusion = 0\n`;
    return Array.from({ length: seeds }, (_, seed) => {
      const last = simulate("private", `--clients 1000 --partition iid --seed ${seed}`, more).at(-1);
      return 100 * (last?.test_accuracy ?? NaN);
    });
  });
  const means = runs.map((each) => each.reduce((sum, accuracy) => sum + accuracy) / seeds);
  const cells = runs.map((each, i) => {
    const spread = seeds > 1 ? ` (${Math.min(...each).toFixed(1)}–${Math.max(...each).toFixed(1)})` : "";
    return `${means[i]?.toFixed(1)}${spread}`;
  });
  console.log(`| ${label} | ${cells.join(" | ")} |`);
  return { label, points: EPSILONS.map((x, i) => /** @type {[number, number]} */ ([x, means[i]])) };
});

savePlot("privacy", {
  title: "MNIST under differential privacy, 1,000 clients",
  x: { label: "Epsilon, at delta 10⁻⁶", ticks: EPSILONS, log: true },
  y: { label: "Test accuracy after 3 rounds, %", ticks: [76, 78, 80, 82, 84, 86] },
  series,
});
