/** Fetches parts of MNIST, and hands each client a slice that no other tab has. */

export const SIDE = 28;
export const PIXELS = SIDE * SIDE;
export const SLICE_LOCK = "mnist slice ";

export interface Digits {
  x: Float32Array;
  y: Uint8Array;
}

/** A file holds its images and then its labels, a byte each. */
export async function fetchDigits(name: number | "test"): Promise<Digits> {
  const response = await fetch(`mnist/${name}.bin`);
  if (!response.ok) throw new Error(`cannot fetch the digits: HTTP status ${response.status}`);
  const bytes = new Uint8Array(await response.arrayBuffer());
  const split = (bytes.length / (PIXELS + 1)) * PIXELS;
  return {
    x: new Float32Array(bytes.subarray(0, split)).map((pixel) => pixel / 255),
    y: bytes.subarray(split),
  };
}

/** The slice is held by a Web Lock until `signal` fires or the tab closes. */
export async function claimSlice(slices: number, signal: AbortSignal): Promise<number> {
  const released = new Promise((resolve) => signal.addEventListener("abort", resolve));
  const start = Math.floor(Math.random() * slices);
  for (let i = 0; i < slices; i++) {
    const slice = (start + i) % slices;
    const claimed = await new Promise<boolean>((resolve) => {
      void navigator.locks.request(SLICE_LOCK + slice, { ifAvailable: true }, (lock) => {
        resolve(lock !== null);
        return lock && released;
      });
    });
    if (claimed) return slice;
  }
  throw new Error(`all ${slices} slices of the data are taken`);
}
