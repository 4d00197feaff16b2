/** Fetches parts of MNIST, and hands each client a slice that no other tab has. */

import { download, make, paint } from "./dom.js";
import type { Scored } from "./task.js";

export const SIDE = 28;
export const PIXELS = SIDE * SIDE;
export const SLICES = 100;
const SLICE_LOCK = "mnist slice ";

export interface Digit {
  /** From 0 for the background to 1 for ink. */
  pixels: Float32Array;
  label: number;
}

/** A file holds its images and then its labels, a byte each. */
export async function fetchDigits(name: number | "test" | "examples"): Promise<Digit[]> {
  const bytes = new Uint8Array(await (await download(`mnist/${name}.bin`)).arrayBuffer());
  const split = (bytes.length / (PIXELS + 1)) * PIXELS;
  const ink = new Float32Array(bytes.subarray(0, split)).map((pixel) => pixel / 255);
  return [...bytes.subarray(split)].map((label, i) => ({
    pixels: ink.subarray(i * PIXELS, (i + 1) * PIXELS),
    label,
  }));
}

export function toArrays(digits: Digit[]): { x: Float32Array; y: Uint8Array } {
  const x = new Float32Array(digits.length * PIXELS);
  digits.forEach(({ pixels }, i) => x.set(pixels, i * PIXELS));
  return { x, y: Uint8Array.from(digits, ({ label }) => label) };
}

/** `prepare` makes the model's inputs. */
export async function fetchTestSet(prepare = toArrays): Promise<Pick<Scored, "testSet" | "score">> {
  const { x, y } = prepare(await fetchDigits("test"));
  return {
    testSet: `${y.length.toLocaleString("en")} test digits`,
    async score(model) {
      const logits = await model.predict(x);
      const right = y.filter((label, row) => {
        const scores = logits.subarray(10 * row, 10 * (row + 1));
        return scores[label] === Math.max(...scores);
      });
      return right.length / y.length;
    },
  };
}

/** Moves an image right and down. */
export function shift(pixels: Float32Array, right: number, down: number): Float32Array {
  return pixels.map((_, i) => {
    const x = (i % SIDE) - right;
    return x >= 0 && x < SIDE ? (pixels[i - right - down * SIDE] ?? 0) : 0;
  });
}

/** The digits side by side, white on black. */
export function picture(digits: Digit[], title: string): HTMLCanvasElement {
  const canvas = make("canvas", { className: "digits", role: "img", title, ariaLabel: title });
  return paint(canvas, [SIDE * digits.length, SIDE], (x, y) => {
    const grey = 255 * (digits[Math.floor(x / SIDE)]?.pixels[y * SIDE + (x % SIDE)] ?? 0);
    return [grey, grey, grey];
  });
}

/** Fetches a free slice. It is held by a Web Lock until `signal` fires or the tab closes. */
export async function claimSlice(signal: AbortSignal): Promise<{ slice: number; digits: Digit[] }> {
  const released = new Promise((resolve) => signal.addEventListener("abort", resolve));
  const start = Math.floor(Math.random() * SLICES);
  for (let i = 0; i < SLICES; i++) {
    const slice = (start + i) % SLICES;
    const digits = await new Promise<Digit[] | undefined>((resolve, reject) => {
      const hold = async (lock: Lock | null) => {
        resolve(lock ? await fetchDigits(slice) : undefined);
        if (lock) await released;
      };
      navigator.locks.request(SLICE_LOCK + slice, { ifAvailable: true }, hold).catch(reject);
    });
    if (digits) return { slice, digits };
  }
  throw new Error(`all ${SLICES} slices of the data are taken`);
}
