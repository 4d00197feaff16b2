/** The first task: MNIST, and the visitor's own drawings. */

import { element, make, say } from "./dom.js";
import { Guesses } from "./guesses.js";
import { SIDE, claimSlice, fetchDigits, picture, shift, slicesTaken, toArrays, type Digit } from "./mnist.js";
import { Pad } from "./pad.js";
import { ROUND_CLIENTS, type Task } from "./task.js";

const MOST_CLIENTS = 16;
/** The task's `max_steps` times its `batch_size`. */
const ROUND_EXAMPLES = 200;
const COPIES = 25;
const SHOWN_DRAWINGS = 6;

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

/** Gives the list that the visitor's drawings are added to. */
function collectDrawings(pad: Pad): Digit[] {
  const drawings: Digit[] = [];
  for (let label = 0; label < 10; label++) {
    const onclick = () => {
      const pixels = pad.read();
      if (!pixels) return say("added", "Draw a digit first.");
      drawings.push({ pixels, label });
      pad.finish();
      element("drawings").querySelector("canvas")?.remove();
      element("drawings").prepend(picture(drawings.slice(-SHOWN_DRAWINGS), "Your latest drawings"));
      say("added", `Added as ${label}. You train on ${drawings.length} of your own.`);
    };
    const button = make("button", { type: "button", ariaLabel: `Add as ${label}`, onclick }, String(label));
    element("labels").append(button);
  }
  return drawings;
}

/** Sets up the card. The function that it gives makes the task, each time that it is chosen. */
export async function setUpDigits(clients: number | undefined): Promise<() => Promise<Task>> {
  const [tests, examples] = await Promise.all([fetchDigits("test"), fetchDigits("examples")]);
  const test = toArrays(tests);
  const guesses = new Guesses(() => pad.read());
  const pad: Pad = new Pad(
    () => guesses.refresh(),
    (wanted) => pick(examples.filter(({ label }) => label === (wanted ?? label))),
  );
  const drawings = collectDrawings(pad);

  return async () => ({
    name: "mnist",
    // The first tab fills a round by itself, and each later one brings one client.
    clients: clients ?? Math.max(1, ROUND_CLIENTS - (await slicesTaken())),
    mostClients: MOST_CLIENTS,
    tiling: { side: SIDE, columns: 4, rows: 4, caption: "Each tile is the change to one neuron's weights." },
    async hold(client, left) {
      const slice = await claimSlice(left);
      const digits = await fetchDigits(slice);
      return {
        summary: picture(digits.slice(0, 4), `Digits from slice ${slice + 1}`),
        data: () => toArrays(mix(client === 0 ? drawings : [], digits)),
      };
    },
    testSet: `${tests.length.toLocaleString("en")} test digits`,
    async score(model) {
      const logits = await model.predict(test.x);
      guesses.add(model);
      const right = test.y.filter((label, row) => {
        const scores = logits.subarray(10 * row, 10 * (row + 1));
        return scores[label] === Math.max(...scores);
      });
      return right.length / tests.length;
    },
  });
}
