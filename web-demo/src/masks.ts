/** Draws the start of the visitor's update beside the start of what was really uploaded. */

import type { Preview } from "@covey/sdk";

import { element, paint, say } from "./dom.js";
import type { Tiling } from "./task.js";

const ZERO = [15, 20, 32];
const RISE = [255, 186, 92];
const FALL = [84, 178, 255];

export function valuesShown({ side, columns, rows }: Tiling): number {
  return side * side * columns * rows;
}

/** Each tile is scaled to its own largest value. */
export function draw(id: string, values: number[], { side, columns, rows }: Tiling): void {
  const tiles = Array.from({ length: columns * rows }, (_, i) => {
    const tile = values.slice(i * side * side, (i + 1) * side * side);
    const largest = Math.max(Number.MIN_VALUE, ...tile.map(Math.abs));
    return tile.map((value) => value / largest);
  });
  paint(element(id), [side * columns, side * rows], (x, y) => {
    const tile = tiles[Math.floor(y / side) * columns + Math.floor(x / side)];
    const value = tile?.[(y % side) * side + (x % side)] ?? 0;
    return (value > 0 ? RISE : FALL).map(
      (full, i) => Math.abs(value) * full + (1 - Math.abs(value)) * (ZERO[i] ?? 0),
    );
  });
}

/** `when` is a phrase such as "in round 3". */
export function showPreview(tiling: Tiling, when: string, preview: Preview): void {
  draw("update", preview.update, tiling);
  draw(
    "masked",
    preview.masked.map((word) => word - 2 ** 31),
    tiling,
  );
  say("previewed", `The start of each, ${when}. ${tiling.caption}`);
}

export function clearPreview(): void {
  for (const id of ["update", "masked"]) paint(element(id), [1, 1], () => ZERO);
  say("previewed", "Both pictures appear with the first upload.");
}
