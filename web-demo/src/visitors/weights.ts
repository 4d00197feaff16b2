/** Draws what the model has learned: its latest weights less its first, which were random. */

import type { Model } from "@covey/sdk";

import { draw, valuesShown } from "../masks.js";
import { SIDE } from "../mnist.js";
import { fail } from "../notice.js";
import { WEIGHTS } from "./task.js";

/** A pixel and the eight around it, whose noise partly cancels. */
const NEAR = [-SIDE, 0, SIDE].flatMap((row) => [row - 1, row, row + 1]);

let first: Float32Array | undefined;
let latest: { version: number; weights: Float32Array } | undefined;

async function read(model: Model): Promise<void> {
  const { version = 0 } = model;
  const tensors = Object.values(await model.weights().finally(() => model.dispose()));
  const weights = tensors.find(({ length }) => length === valuesShown(WEIGHTS));
  if (!weights) return;
  if (version === 0) first = weights;
  if (version >= (latest?.version ?? 0)) latest = { version, weights };
  if (!first || !latest) return;
  const learned = latest.weights.map((weight, i) => weight - (first?.[i] ?? 0));
  const smoothed = learned.map((_, i) => NEAR.reduce((sum, step) => sum + (learned[i + step] ?? 0), 0));
  draw("weights", [...smoothed], WEIGHTS);
}

/** Takes a version over. Versions come in any order. */
export function adopt(model: Model): void {
  read(model).catch((error: unknown) => fail(adopt, error));
}
