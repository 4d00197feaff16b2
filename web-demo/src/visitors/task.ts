/** What this page knows of its task, `tasks/visitors.toml`. */

import { PIXELS, SIDE, fetchDigits, toArrays } from "../mnist.js";
import type { Tiling } from "../task.js";

export const TASK = "visitors";
export const DIGITS_EACH = 10;

/** The model has a weight for each pixel of each digit, so an update's first values are pictures. */
export const UPDATE: Tiling = {
  side: SIDE,
  columns: 3,
  rows: 3,
  caption: "Each tile is the change to one digit's weights, and would give the visitor's handwriting away.",
};
export const WEIGHTS: Tiling = { side: SIDE, columns: 10, rows: 1, caption: "" };

/** Makes the model's inputs. */
export type Prepare = typeof toArrays;

/** The model learns much sooner from digits less their mean. That of public examples costs no privacy. */
export async function fetchPrepare(): Promise<Prepare> {
  const examples = await fetchDigits("examples");
  const ink = (pixel: number) => examples.reduce((sum, { pixels }) => sum + (pixels[pixel] ?? 0), 0);
  const mean = Array.from({ length: PIXELS }, (_, pixel) => ink(pixel) / examples.length);
  return (digits) => {
    const { x, y } = toArrays(digits);
    return { x: x.map((value, i) => value - (mean[i % PIXELS] ?? 0)), y };
  };
}
