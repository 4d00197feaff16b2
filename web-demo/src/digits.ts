/** The first task: MNIST, and the visitor's own drawings. */

import { collectDrawings } from "./drawings.js";
import { Guesses } from "./guesses.js";
import {
  SIDE,
  claimSlice,
  fetchDigits,
  fetchTestSet,
  picture,
  shift,
  toArrays,
  type Digit,
} from "./mnist.js";
import { Pad } from "./pad.js";
import type { Task } from "./task.js";

/** The task's `max_steps` times its `batch_size`. */
const ROUND_EXAMPLES = 200;
const COPIES = 25;

function pick<T>(items: T[]): T {
  return items[Math.floor(Math.random() * items.length)] as T;
}

/** A few drawings would be lost among hundreds of digits, so nudged copies fill up to half of a round. */
function mix(drawings: Digit[], slice: Digit[]): Digit[] {
  const copies = Math.min(COPIES * drawings.length, ROUND_EXAMPLES / 2);
  return Array.from({ length: ROUND_EXAMPLES }, (_, i) => {
    if (i >= copies) return pick(slice);
    const { pixels, label } = pick(drawings);
    return { pixels: shift(pixels, pick([-1, 0, 1]), pick([-1, 0, 1])), label };
  });
}

/** Sets up the card. */
export async function setUpDigits(): Promise<Task> {
  const [testSet, examples] = await Promise.all([fetchTestSet(), fetchDigits("examples")]);
  const guesses = new Guesses(() => pad.read());
  const pad: Pad = new Pad(
    () => guesses.refresh(),
    (wanted) => pick(examples.filter(({ label }) => label === (wanted ?? label))),
  );
  const drawings = collectDrawings(pad);

  return {
    name: "mnist",
    tiling: { side: SIDE, columns: 4, rows: 4, caption: "Each tile is the change to one neuron's weights." },
    hasData: () => true,
    async hold(client, left) {
      const { slice, digits } = await claimSlice(left);
      return {
        summary: picture(digits.slice(0, 4), `Digits from slice ${slice + 1}`),
        data: () => toArrays(mix(client === 0 ? drawings : [], digits)),
      };
    },
    ...testSet,
    adopt: (model) => guesses.adopt(model),
    forget: () => guesses.forget(),
  };
}
