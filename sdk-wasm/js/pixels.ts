/** Gets an image's pixels from the browser's decoder, through a canvas. */

import type { Pixels } from "./types.js";

/** iOS 17 has no larger canvas. Halving both sides brings any image that is allowed within it. */
const CANVAS_PIXELS = 2 ** 24;
const MOST_PIXELS = 4 * CANVAS_PIXELS;
const PROBE = { side: 4, colour: [40, 120, 200, 255] };
/** Some browsers change the last bits of a few pixels, which does an image no harm. */
const HARMLESS_NOISE = 8;

let isCanvasTrue = false;

function paint(
  width: number,
  height: number,
  draw: (context: OffscreenCanvasRenderingContext2D) => void,
): Pixels {
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  if (!context) throw new Error("there is no memory for it");
  draw(context);
  return { width, height, data: new Uint8Array(context.getImageData(0, 0, width, height).data.buffer) };
}

/** Against fingerprinting, a browser may answer with random pixels, and say nothing. */
function givesWhatWasDrawn(): boolean {
  const { side, colour } = PROBE;
  const { data } = paint(side, side, (context) => {
    context.fillStyle = `rgb(${colour.slice(0, 3).join()})`;
    context.fillRect(0, 0, side, side);
  });
  return data.every((value, at) => Math.abs(value - (colour[at % 4] ?? 0)) <= HARMLESS_NOISE);
}

export async function pixelsOf(image: Blob | ImageBitmap | Pixels): Promise<Pixels> {
  if ("data" in image) return image;
  if (typeof OffscreenCanvas === "undefined")
    throw new Error("there is no image decoder here, so give its pixels as { data, width, height }");
  const bitmap = image instanceof Blob ? await createImageBitmap(image) : image;
  try {
    isCanvasTrue ||= givesWhatWasDrawn();
    if (!isCanvasTrue)
      throw new Error(
        "this browser hides a canvas's pixels, as Firefox does with `privacy.resistFingerprinting`; turn that protection off for this site",
      );
    const count = bitmap.width * bitmap.height;
    if (count > MOST_PIXELS) throw new Error(`it is past the limit of ${MOST_PIXELS} pixels`);
    const side = (length: number) => (count > CANVAS_PIXELS ? Math.floor(length / 2) : length);
    const [width, height] = [side(bitmap.width), side(bitmap.height)];
    return paint(width, height, (context) => context.drawImage(bitmap, 0, 0, width, height));
  } finally {
    bitmap.close();
  }
}
