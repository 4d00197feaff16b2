/** Whole rounds of Python clients, in Covey and in Flower with SecAgg+. The job is in rounds/. */

import { ensurePython } from "../../tools/python.mjs";
import { buildWheel } from "../../tools/wheel.mjs";
import { capture } from "./aggregation.mjs";
import { costTable, figure } from "./table.mjs";

export function rounds({ quick }) {
  const [clients, count, width] = quick ? [4, 1, 8] : [10, 3, 64];
  buildWheel();
  ensurePython();
  const measure = (length, ...names) =>
    JSON.parse(capture("python", ["tests/bench/rounds/run.py", clients, length, width, ...names]));
  // On two cores, a deployed Flower misses its own time limits in a later round. Its first is a lower bound.
  const sides = { ...measure(count, "covey", "direct"), ...measure(1, "deployed") };
  const { covey, deployed, direct } = sides;
  console.log(`${clients} clients, ${count} rounds, ${figure(covey.values)} values.`);
  for (const [side, { elapsed, up, down, error }] of Object.entries(sides)) {
    console.log(
      `${side}: ${figure(elapsed)} s elapsed, ${figure(up / 1e6)} MB up, ${figure(down / 1e6)} MB down. ` +
        `The weights are off by ${error.toExponential(1)} of the distance that they moved.`,
    );
  }
  const cpu = { work: "CPU time in all", cost: (side) => side.cpu, timesLess: 5 };
  const running = { work: "Without start-up and imports", cost: (side) => side.cpu - side.start_up };
  const bytes = { work: "Bytes", cost: (side) => (side.up + side.down) / 1e6, unit: "MB", atMost: 1 };
  const beside = (peer, side, measures) =>
    measures.map(({ cost, ...row }) => ({ ...row, ours: cost(covey), peer, theirs: cost(side) }));
  return costTable([
    ...beside("Flower, deployed: its first round alone", deployed, [cpu]),
    ...beside("Flower, on bare sockets", direct, [cpu, running, bytes]),
  ]);
}
